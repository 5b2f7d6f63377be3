from bench.system.collectives import gathered as gathered  # moved
from bench.system.tensors import narrowed as narrowed  # moved
