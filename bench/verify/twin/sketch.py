from bench.verify.sketch import real as real  # moved
from bench.verify.sketch import sketch as sketch  # moved
