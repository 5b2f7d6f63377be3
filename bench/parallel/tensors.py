from bench.parallel.gradients import trainable as trainable  # moved
