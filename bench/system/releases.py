from bench.system.cache import Release as Release  # moved
from bench.system.cache import download as download  # moved
from bench.system.cache import fetch as fetch  # moved
