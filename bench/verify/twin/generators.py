from bench.probe.generators import TORCH as TORCH  # moved
