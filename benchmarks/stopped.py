"""`python -m benchmarks.stopped STEPS SCRIPT ...`: the script alone, for so many updates."""

import itertools
import os
import runpy
import sys
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

steps, updates = int(sys.argv[1]), itertools.count(1)


@register_optimizer_step_post_hook
def stop(*_):
    if next(updates) == steps:
        dist.barrier()
        os._exit(0)


del sys.argv[:2]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
