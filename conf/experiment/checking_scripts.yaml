# @package _global_
# check on two ranks, beside the same updates of the script under torchrun.
experiment:
  name: checking_scripts
  quick:
    - -- check script=no_set_epoch.py
    - -- check script=resnet18.py
  full:
    - repeats=3 -- check script=no_set_epoch.py
    - repeats=3 -- check script=no_loader.py
    - repeats=3 -- check script=resnet18.py
    - repeats=3 -- check script=distilgpt2.py
