# DeepSpeed, at the ZeRO stage backend.stage. It must be installed.
name: deepspeed
