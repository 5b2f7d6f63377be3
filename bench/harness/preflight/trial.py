from bench.harness.preflight import preflight as preflight  # moved
