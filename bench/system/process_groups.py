from bench.system.collectives import COLLECTIVE_TIMEOUT as COLLECTIVE_TIMEOUT  # moved
from bench.system.collectives import calm_event_threads as calm_event_threads  # moved
from bench.system.collectives import finalize_mpi as finalize_mpi  # moved
from bench.system.collectives import new_group as new_group  # moved
