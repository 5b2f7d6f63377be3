from bench.verify.rules.loaders import RepeatedOrder as RepeatedOrder  # moved
