"""Turns a lost rank or server into an error in a script, where no launcher of ours would end the job.

BytePS never notices that a peer has gone, and waits for it for ever. So each rank counts its operations,
which all ranks start alike, and tells the first node's keeper whenever it has finished all that it began.
When a rank goes, the keeper tells the others that rank's count. Operations up to it will finish, and later
ones fail. So a rank that has merely finished first is no error, and it need not say goodbye.
"""

import os
import threading
from concurrent.futures import Future
from typing import Any, TypeVar

from bench.errors import RankExiting, RunFailure, format_error
from bench.parallel.byteps.notices import Cutoff, NoticeLine, Tally

T = TypeVar("T")
_SECONDS_TO_HEAR_THE_CAUSE = 5


class Lookout:
    """One rank's count of operations, with a thread that listens to the keeper."""

    def __init__(self, line: NoticeLine, name: str, keeper_name: str) -> None:
        self._line = line
        self._name = name
        self._keeper_name = keeper_name
        self._changed = threading.Condition()
        self._started = 0
        self._under_way: set[Future[Any]] = set()
        self._cutoff: Cutoff | None = None
        self._has_failed = False
        # A loader's worker must not hold the connection open, or it would hide this process's death.
        os.register_at_fork(after_in_child=line.connection.close)
        threading.Thread(target=self._listen, name="lockstep-lookout", daemon=True).start()

    def guard(self, operation: Future[T]) -> Future[T]:
        guarded: Future[T] = Future()
        with self._changed:
            self._started += 1
            self._under_way.add(guarded)
            self._settle()
        operation.add_done_callback(lambda _: self._pass_on(operation, guarded))
        return guarded

    def leave(self, seconds: float) -> None:
        """Give the operations under way so long to finish, since the other ranks need them, and hang up."""
        with self._changed:
            self._changed.wait_for(lambda: not self._under_way, seconds)
            self._cut_off(Cutoff(self._started, f"{self._name} is exiting."))
            self._line.hang_up()

    def _pass_on(self, operation: Future[T], guarded: Future[T]) -> None:
        error = operation.exception()
        with self._changed:
            if guarded not in self._under_way:
                return
            if error:
                # The keeper may know the cause, such as the death of a rank whose gloo connection broke.
                failure = Cutoff(0, f"on {self._name}: {format_error(error)}")
                if isinstance(error, RankExiting):  # as the keeper would say a moment later
                    failure = Cutoff(0, f"{self._name} has ended or died.")
                self._line.send(failure)
                self._changed.wait_for(lambda: self._has_failed, _SECONDS_TO_HEAR_THE_CAUSE)
                self._cut_off(failure)
                return
            self._under_way.remove(guarded)
            if not self._under_way:  # before anybody hears of the result, and perhaps exits at once
                self._line.send(Tally(self._started))
            guarded.set_result(operation.result())
            self._settle()

    def _listen(self) -> None:
        while True:
            received = self._line.receive()
            with self._changed:
                if received is None:
                    self._cut_off(Cutoff(0, f"{self._keeper_name} died, or its host cannot be reached."))
                    return
                for notice in received:
                    if isinstance(notice, Cutoff):
                        self._cut_off(notice)

    def _cut_off(self, cutoff: Cutoff) -> None:
        earlier = self._cutoff or cutoff
        self._cutoff = Cutoff(min(cutoff.operations, earlier.operations), earlier.reason)
        self._settle()

    def _settle(self) -> None:
        """Fail what can no longer finish, and hang up once this rank needs the servers no more."""
        if self._cutoff and self._under_way and self._started > self._cutoff.operations:
            self._has_failed = True
            self._line.send(Cutoff(0, self._cutoff.reason))
            while self._under_way:
                self._under_way.pop().set_exception(RunFailure(f"The exchange failed: {self._cutoff.reason}"))
        if self._cutoff and not self._under_way and self._started >= self._cutoff.operations:
            self._line.hang_up()
        self._changed.notify_all()


_posted: Lookout | None = None


def post(lookout: Lookout) -> None:
    """Have all of this process's operations on BytePS pass by `lookout` from now on."""
    global _posted
    _posted = lookout


def is_posted() -> bool:
    """Return whether this is a script's rank. Its keeper ends the servers, so it never shuts BytePS down."""
    return _posted is not None


def guard(operation: Future[T]) -> Future[T]:
    """Return a future that ends as `operation` does, or fails if that never can.

    Every rank must call it for each operation. Under our own launcher it returns `operation` itself.
    """
    return _posted.guard(operation) if _posted else operation
