from bench.probe.models import SEPARATOR as SEPARATOR  # moved
