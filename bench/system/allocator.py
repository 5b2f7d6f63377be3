from bench.system.heap import MALLOC_VARIABLES as MALLOC_VARIABLES  # moved
from bench.system.heap import keep_freed_memory as keep_freed_memory  # moved

VARIABLES = MALLOC_VARIABLES  # moved
