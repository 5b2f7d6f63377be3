from bench.parallel.barrier import LAST_START as LAST_START  # moved
