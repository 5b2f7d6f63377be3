"""How watched ranks talk without ever holding up the training.

A rank that entered a collective alone could not leave it. So the ranks first meet in the rendezvous store,
where any of them can call the watching off, and then either all enter the collective or none does.
"""

import atexit
import json
import threading
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch.distributed as dist
from torch import Tensor

from bench.system.collectives import all_gather_object, all_reduce, encode, using_group

_WATCHDOG_SECONDS = 0.2
# All ranks have just met, so connecting takes longer than this only if one of them cannot.
_SECONDS_TO_CONNECT = 15
DESTROYED = "the process group was destroyed."
_UNEQUAL = (
    "the ranks have not all taken the same number of steps, as under join() or when one skips an update."
)
# For each open block of this process, the barriers that it has come to.
_arrivals: dict[str, int] = {}


class Unwatchable(Exception):
    """Watching cannot go on. The message says why."""


class Rendezvous:
    """The key `state` holds the number of barriers passed and, once watching has ended, a space and why."""

    def __init__(self, timeout: float, cleanup: ExitStack) -> None:
        self.group: Any = None
        self._timeout, self._cleanup = timeout, cleanup
        self._world, self._rank, self._ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
        store = dist.distributed_c10d._get_default_store()
        self._name = f"lockstep/{store.add(f'lockstep/blocks/{self._rank}', 1)}"
        self._store = dist.PrefixStore(self._name, store)
        self._store.compare_set("state", "", "0")
        _arrivals[self._name] = 0
        cleanup.callback(_arrivals.pop, self._name, None)
        self._is_over = threading.Event()
        self._watchdog = threading.Thread(target=self._run_watchdog, name="lockstep", daemon=True)
        self._watchdog.start()
        # A thread that is inside the store when the interpreter ends would abort the process.
        atexit.register(self.leave)

    @property
    def world_exists(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._world

    def _connect(self) -> None:
        # Alone first, so that a rank without a usable interface fails before the others wait for it.
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(seconds=_SECONDS_TO_CONNECT))
        self.barrier()
        seconds = min(self._timeout, _SECONDS_TO_CONNECT + self._ranks / 10)
        self.group = group = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
        self._cleanup.callback(lambda: dist.destroy_process_group(group) if self.world_exists else None)
        self.group.set_timeout(timedelta(seconds=self._timeout))

    def all_gather(self, place: str, value: object, kind: Any) -> list[Any]:
        """Every rank's value, if all are at the same place in the training."""
        if not self.world_exists:
            raise Unwatchable(DESTROYED)
        if self.group is None:  # only now are all ranks known to have made the same groups of their own
            self._connect()
        self.barrier()
        with using_group(self.group):
            places, values = zip(
                *all_gather_object((place, msgspec.Raw(encode(value))), tuple[str, msgspec.Raw]), strict=True
            )
        if len(set(places)) > 1:
            raise Unwatchable(_UNEQUAL)
        return [msgspec.msgpack.decode(value, type=kind) for value in values]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self.barrier()
        with using_group(self.group):
            return all_reduce(tensor)

    def barrier(self) -> None:
        """Return on all ranks, or raise on all."""
        _arrivals[self._name] = number = _arrivals[self._name] + 1
        if self._store.add("arrived", 1) == number * self._ranks:
            self._store.compare_set("state", str(number - 1), str(number))
        started, has_called = time.monotonic(), False
        while (state := self._state())[0] < number:
            if state[1]:
                raise Unwatchable(state[1])
            waited = time.monotonic() - started
            if waited > self._timeout:
                self._cancel(number, f"not all ranks came within timeout={self._timeout:g} seconds.")
            elif waited > _WATCHDOG_SECONDS and not has_called:
                self._store.set("waiting", json.dumps([number, _progress()]))
                has_called = True
            time.sleep(min(0.05, 1e-4 + waited / 10))

    def end(self, reason: str) -> str:
        """Release the other ranks. Returns the first reason that any rank gave."""
        with suppress(RuntimeError):  # the store ends with the process that serves it
            while not (state := self._state())[1]:
                self._cancel(state[0] + 1, reason)
            return state[1]
        return reason

    def leave(self) -> None:
        self._is_over.set()
        self._watchdog.join(self._timeout)
        atexit.unregister(self.leave)

    def _state(self) -> tuple[int, str]:
        held, _, reason = self._store.get("state").decode().partition(" ")
        return int(held), reason

    def _cancel(self, number: int, reason: str) -> None:
        """Does nothing if that barrier has been passed meanwhile."""
        self._store.compare_set("state", str(number - 1), f"{number - 1} {reason}")

    def _run_watchdog(self) -> None:
        """A rank that is blocked in one of the script's collectives runs no hook, so a thread speaks for it.

        If it has begun a collective that a waiting rank has not, each is waiting for the other.
        """
        with suppress(Exception):  # the timeout remains
            while not self._is_over.wait(_WATCHDOG_SECONDS):
                if not self._store.check(["waiting"]):
                    continue
                number, waiting = json.loads(self._store.get("waiting"))
                is_ahead = any(count > waiting.get(name, count) for name, count in _progress().items())
                if is_ahead and _arrivals[self._name] < number:
                    self._cancel(number, _UNEQUAL)


def _progress() -> dict[str, int]:
    """How many collectives this rank has begun in each process group, and barriers in each block."""
    counts = dict(_arrivals)
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError, AttributeError):  # not every backend counts
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts
