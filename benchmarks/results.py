from bench.report.collect import ARCHIVE as ARCHIVE  # moved
from bench.studies.publish.archives import pack as pack  # moved
