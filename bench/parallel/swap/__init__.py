"""Gives every `DistributedDataParallel` in a script's process another backend's exchange.

The script keeps the very object that it made, with its class, its `forward`, its names and its broadcasts of
weights and buffers. Only the exchange of gradients changes, and it takes place whenever DDP's would have.

- for_run.py serves `python -m bench backend=NAME -- train.py`, and ../entry.py `bench.replace_ddp`.
- interception.py patches DDP, and hands each new wrapper to the backend that was chosen last.
- exchange.py is what a wrapper then has. By itself that is DDP's reducer, with or without a hook of ours.
- wrapped.py puts `Parallelized` in the reducer's place, and driven.py any other `Engine`.
- methods.py is that for `topk` and `local_sgd` in a script that has taken them home.
- optimizers.py finds a model's optimizers, of which DDP is never told.
"""

from bench.parallel.swap.exchange import Swapped
from bench.parallel.swap.for_run import refuse_unswappable, swap_ddp

__all__ = ["Swapped", "refuse_unswappable", "swap_ddp"]
