# DDP with its PowerSGD hook. Lossy.
name: ddp_powersgd
