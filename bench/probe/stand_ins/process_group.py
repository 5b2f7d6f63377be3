"""Has a script's ranks meet in a store of Lockstep's, however it asks for them."""

import inspect
import itertools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from multiprocessing import parent_process
from typing import Any, NoReturn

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


def meet_in(
    store: Callable[[int, int], dist.Store], joining: Callable[[int, int], AbstractContextManager[object]]
) -> None:
    """Patch `init_process_group`. `store` takes the number of its call and the world size.

    `joining` takes the rank and the world size, and gives the context in which that rank joins.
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
            given |= {"init_method": None, "store": store(next(groups), world_size)}
            original(**given)
        calm_event_threads()


def spawn_only_one() -> None:
    """Give a script that spawns its ranks just one."""

    def spawn(original: Callable[..., Any], given: dict[str, Any]) -> Any:
        arguments = _with_size(given["fn"], given.get("args", ()), given.get("nprocs"), 1)
        return original(**given | {"args": arguments, "nprocs": 1})

    _instead_of_spawning(spawn)


def play_own_rank(local_rank: int, ranks: int) -> None:
    """Have a script that spawns its ranks be one of so many itself, since each has been started already."""

    def spawn(original: Callable[..., Any], given: dict[str, Any]) -> NoReturn:
        given["fn"](local_rank, *_with_size(given["fn"], given.get("args", ()), given.get("nprocs"), ranks))
        raise SystemExit

    _instead_of_spawning(spawn)


def _instead_of_spawning(spawn: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """Patch `torch.multiprocessing.spawn`, until there is a process group. `spawn` gets its arguments."""

    @around(import_module("torch.multiprocessing.spawn"), "start_processes", torch.multiprocessing)
    def _(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **named).arguments
        return original(**given) if dist.is_initialized() else spawn(original, given)


def _with_size(
    function: Callable[..., Any], arguments: tuple[Any, ...], asked: int | None, ranks: int
) -> tuple[Any, ...]:
    """Replace the world size among the arguments, as in `spawn(train, (world_size,), world_size)`."""
    names = itertools.chain(list(inspect.signature(function).parameters)[1:], itertools.repeat(""))
    return tuple(
        ranks if _NAMES_OF_THE_SIZE.fullmatch(name) and isinstance(value, int) and value == asked else value
        for name, value in zip(names, arguments, strict=False)
    )
