from bench.system.tensors.updates import Norms as Norms  # moved
from bench.system.tensors.updates import Vector as Vector  # moved
from bench.system.tensors.updates import inner as inner  # moved
from bench.system.tensors.updates import squared_norm as squared_norm  # moved
from bench.system.tensors.updates import total_norm as total_norm  # moved
