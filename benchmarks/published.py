from bench.studies.real_runs.published import calibrated as calibrated  # moved
