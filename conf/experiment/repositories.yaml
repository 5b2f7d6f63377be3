# @package _global_
# The training scripts of public repositories under `check`, as they are and with planted mistakes.
# A line names a case of bench/studies/repositories/. The study needs clones=FOLDER.
experiment:
  name: repositories
  quick:
    - case=timm
  full:
    # Vision.
    - case=timm

    # Language.
    - case=nanogpt
    - case=trl_sft
    - case=trl_dpo
    - case=torchtitan
    - case=nanochat
    - case=litgpt
    - case=accelerate_accumulation
    - case=accelerate_deepspeed
    - case=deepspeed_example
    - case=horovod_mnist
    - case=byteps_mnist
    - case=cleanrl_ppo
    - case=nanogpt_never_syncs
    - case=nanochat_same_documents
    - case=accelerate_own_count
    - case=horovod_sum
    - case=byteps_no_set_epoch
