from bench.report.compare import Pair as Pair  # moved
