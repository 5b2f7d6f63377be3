# DDP with torch's ZeroRedundancyOptimizer, which shards the optimizer's state.
name: zero
