"""However a script asks for its ranks, they meet in a private file, and the twin is one rank."""

import inspect
import itertools
import os
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import distributed_c10d

from bench.system.fork import signal_on_parent_death
from bench.system.patching import around
from bench.system.process_groups import COLLECTIVE_TIMEOUT, calm_event_threads
from bench.verify.twin.messages import Side
from bench.verify.twin.probe import Probe

_NAMES_OF_THE_SIZE = re.compile(
    r"(world_?)?size|world|n(um)?_?(procs?|processes|gpus?|ranks|devices)(_per_node)?"
)


def install(probe: Probe) -> None:
    spec, groups = probe.spec, itertools.count()

    def require_spawning() -> None:
        if not spec.strategy.spawns:
            probe.relaunch(spawns=True)

    @around(distributed_c10d, "init_process_group", dist, import_module("torch.distributed.device_mesh"))
    def _(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        given = inspect.signature(original).bind(*arguments, **named).arguments
        if os.getppid() != spec.launcher:
            require_spawning()
            signal_on_parent_death()
        rank, world_size = (_given_or_set(given, name) for name in ("rank", "world_size"))
        probe.on_process_group(rank, world_size)
        # An address in the script may be another machine's, and its port would be the twin's too.
        store = dist.FileStore(str(probe.mailbox.folder / f"store.{spec.side}.{next(groups)}"), world_size)
        given |= {"init_method": None, "store": store, "rank": rank, "world_size": world_size}
        with probe.inside("init_process_group"):
            original(**given | {"timeout": COLLECTIVE_TIMEOUT})
        calm_event_threads()

    @around(import_module("torch.multiprocessing.spawn"), "start_processes", torch.multiprocessing)
    def _(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **named).arguments
        if not dist.is_initialized():
            require_spawning()
            if spec.side != Side.RANKS:
                given |= {
                    "nprocs": 1,
                    "args": _for_one_rank(given["fn"], given.get("args", ()), given.get("nprocs")),
                }
        return original(**given)


def _given_or_set(given: dict[str, Any], name: str) -> int:
    if given.get(name, -1) >= 0:
        return int(given[name])
    if name.upper() not in os.environ:
        raise ValueError(f"init_process_group needs {name}=, or the environment variable {name.upper()}")
    return int(os.environ[name.upper()])


def _for_one_rank(
    function: Callable[..., Any], arguments: tuple[Any, ...], ranks: int | None
) -> tuple[Any, ...]:
    """As in `mp.spawn(train, args=(world_size,), nprocs=world_size)`, where the size is a constant."""
    names = itertools.chain(list(inspect.signature(function).parameters)[1:], itertools.repeat(""))
    return tuple(
        1 if _NAMES_OF_THE_SIZE.fullmatch(name) and isinstance(value, int) and value == ranks else value
        for name, value in zip(names, arguments, strict=False)
    )
