from bench.system.patching import mend_staged_reduce_scatter as mend_staged_reduce_scatter  # moved
