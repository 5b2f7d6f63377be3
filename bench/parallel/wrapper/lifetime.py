"""Frees what a script's wrapper held, once the script has dropped it or ends.

A script may train one model after another, as a search over its settings does. A model's memory is free as
soon as the script drops it. Its connections are closed at the next `parallelize`, where the ranks can agree
that none of them needs those any more.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist

from bench.errors import RunFailure
from bench.parallel.crossing.late_updates import LateUpdates
from bench.parallel.transport import Transport
from bench.parallel.wrapper.model import Parallelized
from bench.parallel.wrapper.passes import Passes
from bench.probe.private.distributed import process_groups
from bench.system.collectives import all_gather_object
from bench.system.processes import at_exit, is_ending_with_error


@dataclass(frozen=True)
class _Holdings:
    """What one wrapper has opened."""

    passes: weakref.ref[Passes]
    transport: Transport
    groups: list[dist.ProcessGroup]


_opened: list[_Holdings | None] = []  # for each call of `parallelize`, until it is closed


def managed(make: Callable[[], Parallelized]) -> Parallelized:
    """Make a wrapper, and close the connections of those that are gone. All ranks call it together."""
    before = process_groups()
    wrapper = make()
    assert wrapper.passes
    groups = [group for group in process_groups() if group not in before]
    gone = [number for number, held in enumerate(_opened) if held and held.passes() is None]
    for number in sorted(set.intersection(*map(set, all_gather_object(gone)))):
        _close(number)
    at_exit(partial(_close_at_exit, len(_opened)))
    _opened.append(_Holdings(weakref.ref(wrapper.passes), wrapper.passes.exchange.transport, groups))
    weakref.finalize(wrapper, _release, wrapper.passes.late, threading.get_ident()).atexit = False
    return wrapper


def _release(late: LateUpdates | None, loops_thread: int) -> None:
    """Make a dropped wrapper's last update, since until then its guards keep the model alive.

    The garbage collector may call this in one of the very threads that it would wait for.
    """
    if late and threading.get_ident() == loops_thread:
        with suppress(RunFailure, RuntimeError):
            late.release()


def _close(number: int) -> None:
    held, _opened[number] = _opened[number], None
    assert held
    with suppress(RunFailure, RuntimeError):  # A lost rank was an error to whatever needed its part.
        held.transport.close()
    for group in held.groups:
        if group in process_groups():  # or the script has destroyed it, with its default group
            dist.destroy_process_group(group)


def _close_at_exit(number: int) -> None:
    """Keep the process until its part in the last exchange is done, since the other ranks need that."""
    held = _opened[number]
    if held and not is_ending_with_error():
        passes = held.passes()
        with suppress(RunFailure, RuntimeError):
            if passes:
                passes.finish()
            held.transport.close()
