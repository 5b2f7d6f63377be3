from bench.studies.publish.tables import quoted_folders as quoted_folders  # moved
