from bench.parallel.crossing.late_updates import CrossingEngine

BucketCrossing = CrossingEngine  # transitional
