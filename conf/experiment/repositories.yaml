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
