from bench.studies.benchmarks.diagnoses import Defect as Defect  # moved
from bench.studies.benchmarks.diagnoses import measured_with as measured_with  # moved
