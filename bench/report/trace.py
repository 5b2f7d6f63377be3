from bench.report.speed import write_trace as write_trace  # moved
