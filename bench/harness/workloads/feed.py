from bench.harness.workloads.workload import feed as feed  # moved
