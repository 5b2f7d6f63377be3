# distilgpt2 with LoRA, replicated and sharded.
defaults:
  - override /model: custom
  - override /dataset: custom
  - override /optimizer: custom
model:
  factory: examples/lora.py:model
  find_unused: false
dataset:
  factory: examples/lora.py:lines
optimizer:
  factory: examples/lora.py:optimizer
lr: 0.001
warmup_steps: 3
decay: linear
batch_size: 4
epochs: 1
experiment:
  quick:
    - backend=ddp,zero,fsdp
