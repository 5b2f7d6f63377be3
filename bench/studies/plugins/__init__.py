"""The parts that only studies need. Each is switched on by its key, and is unknown to the core."""

from bench.studies.plugins.adaptdl import AdaptDl
from bench.studies.plugins.samplers import LoaderSamplers, SameMasks
from bench.studies.plugins.summing_byteps import SummingBytePS

PLUGINS = (LoaderSamplers, SameMasks, AdaptDl, SummingBytePS)
