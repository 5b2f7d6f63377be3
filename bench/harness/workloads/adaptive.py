from bench.harness.workloads.plan import AdaptivePlan as AdaptivePlan  # moved
from bench.harness.workloads.plan import adascale_gain as adascale_gain  # moved
