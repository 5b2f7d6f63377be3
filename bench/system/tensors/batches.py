from bench.system.tensors import mapped as mapped  # moved
from bench.system.tensors import tensors_in as tensors_in  # moved
