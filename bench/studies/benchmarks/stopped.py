"""The baseline for `check`: a script by itself, stopped after as many updates as a check makes.

usage: torchrun ... -m bench.studies.benchmarks.stopped STEPS SCRIPT [ARGUMENTS]
"""

import itertools
import os
import runpy
import sys
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

if __name__ == "__main__":
    steps = int(sys.argv[1])
    updates = itertools.count(1)

    def stop(*_: object) -> None:
        if next(updates) == steps:
            dist.barrier()
            os._exit(0)

    register_optimizer_step_post_hook(stop)
    del sys.argv[:2]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
