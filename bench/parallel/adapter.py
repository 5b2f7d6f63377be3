from bench.parallel.replica_engine import ReplicaEngine as ReplicaEngine  # moved
from bench.parallel.replica_engine import replicated as replicated  # moved
