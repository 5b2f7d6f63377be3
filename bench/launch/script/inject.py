from bench.probe.inject import SPEC_VARIABLE as SPEC_VARIABLE  # moved
