# torch's fully_shard, which shards the parameters, gradients and optimizer state.
name: fsdp
