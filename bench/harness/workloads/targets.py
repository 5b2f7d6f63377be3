from bench.harness.workloads.objective import Targets as Targets  # moved
from bench.harness.workloads.objective import labels_in as labels_in  # moved
