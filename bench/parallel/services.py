from bench.parallel.byteps.runtime import Runtime as Runtime  # moved
from bench.parallel.byteps.runtime import Topology as Topology  # moved
