from bench.harness.recipe import Scaling as Scaling  # moved
from bench.harness.recipe import Schedule as Schedule  # moved
