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
    - case=open_clip
    - case=open_clip_local_loss
    - case=dit
    - case=diffusers_unconditional
    - case=diffusers_text_to_image
    - case=yolov5
    - case=ultralytics
    - case=mmengine
    - case=detr
    - case=imagenet
    - case=mingpt
    - case=timm_never_synced
    - case=open_clip_own_negatives
    - case=dit_one_seed
    - case=diffusers_unprepared_loader
    - case=imagenet_no_set_epoch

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
