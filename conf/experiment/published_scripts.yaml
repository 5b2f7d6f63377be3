# @package _global_
# nanoGPT, timm and TRL's Trainer script, unedited, under each backend on four emulated hosts.
# The benchmark needs clones=FOLDER.
experiment:
  name: published_scripts
  quick:
    - -- published case=nanogpt backends=bucketed speed=80 loop_steps=12
  full:
    - -- published case=nanogpt backends=bucketed+byteps speed=80 loop_steps=12
    - -- published case=timm backends=bucketed+byteps speed=600 loop_steps=12
    - -- published case=trl_sft backends=bucketed+byteps speed=160 loop_steps=12
