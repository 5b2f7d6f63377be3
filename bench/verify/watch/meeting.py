"""How watched ranks talk without ever holding up the training.

A rank that entered a collective alone could not leave it. So the ranks first meet in the rendezvous store,
where any of them can call the watching off, and then either all enter the collective or none does. The
store's key `state` holds the number of barriers passed and, once watching has ended, a space and the reason.
Both a pass and a cancellation are a `compare_set` on it, so only one of them can happen.
"""

import atexit
import json
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch.distributed as dist
from torch import Tensor

from bench.probe.hooks import Unwatchable
from bench.probe.private.distributed import collectives_begun, default_store
from bench.system.collectives import OWN_GROUP, all_gather_object, all_reduce, encode, using_group

DESTROYED = "the process group was destroyed."
_UNEQUAL = (
    "the ranks have not all taken the same number of steps, as under join() or when one skips an update."
)
_WATCHDOG_SECONDS = 0.2
# All ranks have just met, so connecting takes longer than this only if one of them cannot.
_SECONDS_TO_CONNECT = 15
# For each open block of this process, the barriers that it has come to.
_arrivals: dict[str, int] = {}


class Meeting:
    """One block's collectives, over a gloo group of its own. Each returns on all ranks or raises on all."""

    def __init__(
        self,
        timeout: float,
        cleanup: ExitStack,
        connecting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._connecting = connecting
        self._group: Any = None  # until the first collective
        self._timeout = timeout
        self._cleanup = cleanup
        self._world = dist.group.WORLD
        self._ranks = dist.get_world_size()
        block = default_store().add(f"lockstep/blocks/{dist.get_rank()}", 1)
        self._name = f"lockstep/{block}"
        self._store = dist.PrefixStore(self._name, default_store())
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

    def all_gather(self, place: str, value: object, kind: Any) -> list[Any]:
        """Return every rank's value, of the type `kind`, if all are at the same place in the training."""
        if not self.world_exists:
            raise Unwatchable(DESTROYED)
        if self._group is None:  # only now are all ranks known to have made the same groups of their own
            with self._connecting():
                self._connect()
        with self.together():
            gathered = all_gather_object((place, msgspec.Raw(encode(value))), tuple[str, msgspec.Raw])
        if any(other != place for other, _ in gathered):
            raise Unwatchable(_UNEQUAL)
        return [msgspec.msgpack.decode(content, type=kind) for _, content in gathered]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        with self.together():
            return all_reduce(tensor)

    def together(self) -> AbstractContextManager[None]:
        """Wait for all ranks, and return a context in which collectives go over the block's group."""
        self._barrier()
        return using_group(self._group)

    def end(self, reason: str) -> str:
        """Release the other ranks, and return the first reason that any rank gave."""
        with suppress(RuntimeError):  # the store ends with the process that serves it
            while True:
                passed, first_reason = self._state()
                if first_reason:
                    return first_reason
                self._cancel(passed + 1, reason)
        return reason

    def leave(self) -> None:
        """End the watchdog's thread."""
        self._is_over.set()
        self._watchdog.join(self._timeout)
        atexit.unregister(self.leave)

    def _barrier(self) -> None:
        _arrivals[self._name] += 1
        number = _arrivals[self._name]
        if self._store.add("arrived", 1) == number * self._ranks:
            self._store.compare_set("state", str(number - 1), str(number))
        started = time.monotonic()
        has_called_watchdogs = False
        while True:
            passed, reason = self._state()
            if passed >= number:
                return
            if reason:
                raise Unwatchable(reason)
            waited = time.monotonic() - started
            if waited > self._timeout:
                self._cancel(number, f"not all ranks came within timeout={self._timeout:g} seconds.")
            elif waited > _WATCHDOG_SECONDS and not has_called_watchdogs:
                self._store.set("waiting", json.dumps([number, _progress()]))
                has_called_watchdogs = True
            time.sleep(min(0.05, 1e-4 + waited / 10))

    def _connect(self) -> None:
        # Alone first, so that a rank without a usable interface fails before the others wait for it.
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(seconds=_SECONDS_TO_CONNECT))
        self._barrier()
        seconds = min(self._timeout, _SECONDS_TO_CONNECT + self._ranks / 10)
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
        self._cleanup.callback(lambda: dist.destroy_process_group(self._group) if self.world_exists else None)
        self._group.set_timeout(timedelta(seconds=self._timeout))

    def _state(self) -> tuple[int, str]:
        passed, _, reason = self._store.get("state").decode().partition(" ")
        return int(passed), reason

    def _cancel(self, number: int, reason: str) -> None:
        """Call a barrier off, unless it has been passed meanwhile."""
        self._store.compare_set("state", str(number - 1), f"{number - 1} {reason}")

    def _run_watchdog(self) -> None:
        """Speak for this rank while it is blocked in one of the script's collectives, and so runs no hook.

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
    """Return how many collectives this rank has begun in each process group, and barriers in each block.

    The groups of `bench.parallelize` tell nothing, since ranks that are in step send unequally many messages.
    """
    return _arrivals | collectives_begun(left_out=OWN_GROUP)
