from bench.studies.publish.layers import NAMES as NAMES  # moved
from bench.studies.publish.layers import layers_of as layers_of  # moved
