from bench.system.devices import random_states as random_states  # moved
from bench.system.devices import seed_everything as seed_everything  # moved
