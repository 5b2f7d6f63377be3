"""Has a script's ranks meet in a private file, however it asks for them."""

import inspect
import itertools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from multiprocessing import parent_process
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import distributed_c10d

from bench.probe.lines.interception import given_or_set
from bench.system.collectives import COLLECTIVE_TIMEOUT, calm_event_threads
from bench.system.patching import around
from bench.system.processes import signal_on_parent_death

_NAMES_OF_THE_SIZE = re.compile(
    r"(world_?)?size|world|n(um)?_?(procs?|processes|gpus?|ranks|devices)(_per_node)?"
)


def install(
    store: Path, as_one_process: bool, joining: Callable[[int, int], AbstractContextManager[object]]
) -> None:
    """Patch `init_process_group` and `torch.multiprocessing.spawn`.

    The ranks meet in files whose paths begin with `store`. With `as_one_process`, a script that spawns its
    ranks gets only one. `joining` takes the rank and the world size, and gives the context in which it joins.
    """
    groups = itertools.count()

    @around(distributed_c10d, "init_process_group", dist, import_module("torch.distributed.device_mesh"))
    def _(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        given = inspect.signature(original).bind(*arguments, **named).arguments
        if parent_process():
            signal_on_parent_death()
        rank, world_size = given_or_set(given, "rank"), given_or_set(given, "world_size")
        if min(rank, world_size) < 0:
            raise ValueError("init_process_group needs rank= and world_size=, or RANK and WORLD_SIZE")
        given |= {"rank": rank, "world_size": world_size, "timeout": COLLECTIVE_TIMEOUT}
        with joining(rank, world_size):
            # An address in the script may be another machine's, and its port would be every copy's.
            given |= {"init_method": None, "store": dist.FileStore(f"{store}.{next(groups)}", world_size)}
            original(**given)
        calm_event_threads()

    @around(import_module("torch.multiprocessing.spawn"), "start_processes", torch.multiprocessing)
    def _(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **named).arguments
        if as_one_process and not dist.is_initialized():
            given["args"] = _for_one_rank(given["fn"], given.get("args", ()), given.get("nprocs"))
            given["nprocs"] = 1
        return original(**given)


def _for_one_rank(
    function: Callable[..., Any], arguments: tuple[Any, ...], ranks: int | None
) -> tuple[Any, ...]:
    """Replace the world size by 1 among the arguments, as in `spawn(train, (world_size,), world_size)`."""
    names = itertools.chain(list(inspect.signature(function).parameters)[1:], itertools.repeat(""))
    return tuple(
        1 if _NAMES_OF_THE_SIZE.fullmatch(name) and isinstance(value, int) and value == ranks else value
        for name, value in zip(names, arguments, strict=False)
    )
