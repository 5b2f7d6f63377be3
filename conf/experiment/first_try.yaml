# @package _global_
# The training scripts of five public repositories that were held out while `check` was written.
# A line names a case of bench/studies/repositories/held_out.py. The study needs clones=FOLDER.
experiment:
  name: first_try
  quick:
    - case=swin
  full:
    - case=swin
    - case=dino
    - case=minimind
    - case=speechbrain
    - case=guided_diffusion
