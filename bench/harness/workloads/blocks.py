from bench.harness.workloads.models import find_blocks as find_blocks  # moved
