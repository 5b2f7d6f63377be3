from bench.parallel.registry import Backend as Backend  # moved
from bench.parallel.services import Runtime as Runtime  # moved
from bench.parallel.services import Topology as Topology  # moved
