# Correct runs whose ranks may share a GPU: none may be called different.
defaults:
  - equivalence
dataset:
  test_samples: 0
experiment:
  quick:
    - backend=serial,ddp,bucketed,byteps steps=20 optimizer=adamw clip=0.5
      model=custom model.factory=examples/language_model.py:Transformer
      dataset=custom dataset.factory=examples/language_model.py:passages
    - backend=ddp nodes=3 steps=20 optimizer=adamw autocast=bfloat16
      model=custom model.factory=examples/language_model.py:Transformer
      dataset=custom dataset.factory=examples/language_model.py:passages
    - backend=zero,fsdp nodes=2,3 model=transformer dataset=text steps=20 optimizer=adamw clip=0.5
    - backend=ddp,fsdp model=transformer dataset=text steps=20 optimizer=adamw autocast=float16
    - backend=serial,allreduce,bucketed,ddp,byteps nodes=3 global_batch=48 steps=40 clip=0.5
    - backend=ddp,byteps nodes=2 nproc_per_node=2 model=branchnet optimizer=adamw steps=40
    - backend=ddp,bucketed accumulate=2 steps=20 lr_scaling=adascale
    - backend=bucketed,byteps backend.cross_barrier=true backend.bucket_mb=0.1 model=transformer dataset=text steps=20
    - backend=serial,ddp nodes=3 model=resnet18 steps=5 lr=0.01
