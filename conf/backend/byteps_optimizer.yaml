# BytePS's DistributedOptimizer.
name: byteps_optimizer
