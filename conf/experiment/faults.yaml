# @package _global_
# Every known mistake, its verdict, and whether a loss curve would show it.
nodes: 4
epochs: 2
experiment:
  name: faults
  quick:
    - backend=serial
    - backend=serial clip=0.25
    - backend=serial dataset.samples=3999
    - backend=serial decay=cosine
    - backend=serial model=branchnet optimizer.weight_decay=0.01
    - fault=none,double_reduce,sum_not_mean,divide_twice,skip_reduce,dropped_rank,stale_gradient,corrupt_elements
    - fault=hidden_fp16,mean_of_means,no_broadcast,same_data,no_set_epoch,same_dropout
    - fault=clip_before_reduce clip=0.25
    - fault=padded_sampler dataset.samples=3999
    - fault=scheduler_per_rank decay=cosine
    - fault=unsynced_buffers,zero_for_unused model=branchnet optimizer.weight_decay=0.01
    - fault=clip_by_shard backend=fsdp clip=0.25
    - fault=early_optimizer backend=fsdp
    - fault=no_gather backend=zero
    - fault=early_layer backend=bucketed backend.cross_barrier=true
    - fault=none,weigh_by_samples model=transformer dataset=text batch_size=2 steps=64
  full:
    - backend=serial
    - backend=serial clip=0.25
    - backend=serial dataset.samples=3999
    - backend=serial decay=cosine
    - backend=serial model=branchnet optimizer.weight_decay=0.01
    - fault=none,double_reduce,sum_not_mean,divide_twice,skip_reduce,dropped_rank,stale_gradient,corrupt_elements
      backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp,zero,fsdp,deepspeed
    - fault=hidden_fp16,mean_of_means,no_broadcast,same_data,no_set_epoch,same_dropout
      backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp,zero,fsdp,deepspeed
    - fault=clip_before_reduce clip=0.25
      backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp,zero,fsdp,deepspeed
    - fault=padded_sampler dataset.samples=3999
      backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp,zero,fsdp,deepspeed
    - fault=scheduler_per_rank decay=cosine
      backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp,zero,fsdp,deepspeed
    - fault=unsynced_buffers,zero_for_unused model=branchnet optimizer.weight_decay=0.01
      backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp,zero,fsdp,deepspeed
    - fault=clip_by_shard backend=fsdp,deepspeed clip=0.25
    - fault=early_optimizer,no_gather backend=zero,fsdp,deepspeed
    - fault=none,early_layer backend=bucketed,byteps backend.cross_barrier=true
    - fault=none,weigh_by_samples model=transformer dataset=text batch_size=2 steps=64
