# BytePS's DistributedDataParallel.
name: byteps_ddp
