from bench.harness.workloads.formats import read_idx_set as read_idx_set  # moved
