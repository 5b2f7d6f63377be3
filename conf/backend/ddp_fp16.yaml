# DDP with its float16 hook. Lossy.
name: ddp_fp16
compression: fp16
