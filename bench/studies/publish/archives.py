from bench.studies.archives import pack as pack  # moved
