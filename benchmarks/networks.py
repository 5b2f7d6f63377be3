from bench.studies.benchmarks.networks import Defect as Fault  # moved
from bench.studies.benchmarks.networks import measured_with as measured_with  # moved

__all__ = ["Fault"]
