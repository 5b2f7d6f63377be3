# torch's DistributedDataParallel.
name: ddp
