# @package _global_
# Correct runs of every kind: none may be called different.
batch_size: 8
experiment:
  name: equivalence
  quick:
    - backend=serial nodes=1,2,3,4,6 global_batch=96 steps=200
    - backend=allreduce,ddp,byteps nodes=2,3 global_batch=96 steps=200
    - backend=serial nodes=1,3,5 model=branchnet optimizer=adamw global_batch=48 steps=200
    - backend=ddp,byteps,byteps_optimizer,byteps_ddp nodes=4 model=branchnet optimizer=adamw
      global_batch=48 steps=200
    - backend=serial nodes=1,2,3 model=resnet18 global_batch=24 steps=10 dataset.test_samples=0
    - backend=ddp,byteps nodes=3 model=resnet18 global_batch=24 steps=10 dataset.test_samples=0
  full:
    - backend=serial,allreduce,bucketed,ddp,byteps,byteps_optimizer,byteps_ddp nodes=range(1,9)
      global_batch=96 steps=150 seed=1
    - backend=serial,allreduce,bucketed,ddp,byteps,byteps_optimizer,byteps_ddp nodes=range(1,9)
      global_batch=40 steps=120 seed=2 optimizer=adamw augment=crop dataset.samples=1001
    - backend=serial,allreduce,bucketed,ddp,byteps,byteps_optimizer,byteps_ddp nodes=range(1,9)
      global_batch=72 steps=100 seed=3 model=branchnet clip=1 decay=cosine backend.bucket_mb=0.01
      optimizer.momentum=0.9 optimizer.nesterov=true optimizer.weight_decay=5e-4
    - backend=serial,allreduce,bucketed,ddp,byteps,byteps_optimizer,byteps_ddp nodes=1,2,3,5,8
      global_batch=64 steps=70 seed=4 model=branchnet optimizer=adamw dtype=float64
    - backend=serial,allreduce,bucketed,ddp,byteps,byteps_optimizer,byteps_ddp nodes=3 accumulate=2,4 seed=5 steps=60
    - backend=serial nodes=1,2 global_batch=48,96 seed=5 steps=60
    - backend=ddp,byteps nodes=2 nproc_per_node=[2,1] threads=2 accumulate=2 seed=5 steps=60
    - backend=byteps,byteps_optimizer nodes=3 servers=2,3 accumulate=4 seed=5 steps=60
    - backend=serial,allreduce,bucketed,ddp,byteps,byteps_optimizer,byteps_ddp nodes=3
      global_batch=32 steps=10 seed=6 model=resnet18 dataset.test_samples=0
    - backend=serial nodes=1,2,4 global_batch=32 steps=10 seed=6 model=resnet18 dataset.test_samples=0
    - backend=serial,ddp,byteps nodes=3 global_batch=24 steps=4 seed=7 model=resnet50 lr=0.002
      dataset.test_samples=0
    # The sharded backends, and steps that cross the barrier, on the same workloads.
    - backend=zero,fsdp nodes=range(1,9) global_batch=96 steps=150 seed=1
    - backend=zero,fsdp nodes=2,3,5,8
      global_batch=40 steps=120 seed=2 optimizer=adamw augment=crop dataset.samples=1001
    - backend=deepspeed backend.stage=1,2,3 nodes=2,3,5
      global_batch=40 steps=120 seed=2 optimizer=adamw augment=crop dataset.samples=1001
    - backend=fsdp backend.shard=2 nodes=4,6 global_batch=96 steps=150 seed=1
    - backend=zero,fsdp nodes=2,3,5
      global_batch=72 steps=100 seed=3 model=branchnet clip=1 decay=cosine backend.bucket_mb=0.01
      optimizer.momentum=0.9 optimizer.nesterov=true optimizer.weight_decay=5e-4
    - backend=bucketed,byteps backend.cross_barrier=true backend.bucket_mb=0.01 nodes=2,3,5,8
      global_batch=40 steps=120 seed=2 optimizer=adamw augment=crop dataset.samples=1001
    - backend=zero,fsdp,deepspeed nodes=3 global_batch=32 steps=10 seed=6 model=resnet18 dataset.test_samples=0
