# Horovod's DistributedOptimizer.
name: horovod
