from bench.harness.schedule import Scaling as Scaling  # moved
