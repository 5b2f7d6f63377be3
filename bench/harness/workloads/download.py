from bench.harness.workloads.datasets import is_missing as is_missing  # moved
