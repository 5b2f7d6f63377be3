from bench.system.tensors.updates import restricted as restricted  # moved
from bench.system.tensors.updates import retargeted as retargeted  # moved
