"""Threads on which a transport's operations finish by themselves.

`ThreadPoolExecutor` would not do. It refuses work once the interpreter has begun to exit, which is when a
script's last update may be made, and it would keep a failed script from exiting at all.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Protocol

import torch

from bench.errors import RankExiting, RunFailure
from bench.system.processes import at_exit, is_ending_with_error

_SECONDS_BETWEEN_CHECKS = 1
_SECONDS_TO_STOP = 2
_CPU = torch.device("cpu")


class Connections(Protocol):
    """What the jobs of some workers talk over."""

    def check(self) -> None:
        """Raise if a job waits for a message that can no longer come."""

    def hang_up(self) -> None:
        """Close all connections, so that the peers' jobs fail too."""


class Task:
    """A job that was given to `Workers`. It is a `Pending`, whose `wait` returns what the job did."""

    def __init__(self, workers: "Workers") -> None:
        self.future: Future[Any] = Future()
        self._workers = workers

    def wait(self) -> Any:
        while not self.future.done():
            try:
                self.future.exception(_SECONDS_BETWEEN_CHECKS)
            except TimeoutError:
                self._workers.check()
        return self.future.result()


class Workers:
    """Daemon threads that begin jobs in the order given. They end when nothing refers to this any more.

    Once a job has failed, the ranks are out of step. So all unfinished and later jobs then fail with it.
    """

    def __init__(self, count: int, connections: Connections | None = None) -> None:
        self._connections = connections
        self._error: BaseException | None = None
        self._jobs: SimpleQueue[Callable[[], Callable[[], None]] | None] = SimpleQueue()
        _prepare_exit(os.getpid())
        for _ in range(count):
            threading.Thread(target=_serve, args=(self._jobs,), name="lockstep-sums", daemon=True).start()
            weakref.finalize(self, self._jobs.put, None).atexit = False

    def start(self, job: Callable[[], object], device: torch.device = _CPU) -> Task:
        """Queue a job whose tensors are on that device.

        On a GPU it begins once the current stream has done what it was asked so far, runs in a stream of
        its own, and is done only when that stream is. So compute never waits for it.
        """
        task = Task(self)
        _unfinished[task] = self
        if device.type == "cuda":
            job = partial(_beside_compute, job, device, _mark(device))
        if self._error:
            self.fail(self._error)
        else:
            self._jobs.put(partial(self._run, job, task))
        return task

    def check(self) -> None:
        """Fail the jobs if one of them waits in vain."""
        try:
            if self._connections:
                self._connections.check()
        except RunFailure as error:
            self.fail(error)

    def _run(self, job: Callable[[], object], task: Task) -> Callable[[], None]:
        """Do the job, and return what announces its end."""
        if self._error:
            return partial(self.fail, self._error)
        try:
            return partial(_finish, task, task.future.set_result, job())
        except Exception as error:
            return partial(self.fail, error)

    def fail(self, error: BaseException) -> None:
        """Fail all unfinished and later jobs, and hang up."""
        is_first = self._error is None
        self._error = self._error or error
        if is_first and self._connections:
            self._connections.hang_up()
        for task, workers in _unfinished.copy().items():
            if workers is self:
                _finish(task, task.future.set_exception, self._error)


_unfinished: dict[Task, Workers] = {}
_busy: set[int] = set()  # the threads that are in a job, which may have been failed from outside


def _serve(jobs: SimpleQueue[Callable[[], Callable[[], None]] | None]) -> None:
    for run in iter(jobs.get, None):
        _busy.add(threading.get_ident())
        announce = run()
        del run  # whoever waits may count on the job's tensors being free
        announce()
        del announce
        _busy.discard(threading.get_ident())


def _finish(task: Task, settle: Callable[[Any], None], outcome: object) -> None:
    with suppress(InvalidStateError):  # another job's failure came first
        settle(outcome)
    _unfinished.pop(task, None)


@cache
def _prepare_exit(process: int) -> None:
    _unfinished.clear()  # a forked process has its parent's jobs, but not its threads
    _busy.clear()
    at_exit(_finish_before_exit)


def _finish_before_exit() -> None:
    """Stay until the other ranks have what this one owes them, unless an error is ending the program.

    In either case the threads must leave torch first. One that came back from it while the interpreter
    shuts down would abort the process.
    """
    is_failing = is_ending_with_error()
    for task, workers in _unfinished.copy().items():
        if is_failing:
            workers.fail(RankExiting("This rank is ending with an error."))
        with suppress(Exception):  # it concerns only those who wait for the result
            task.wait()
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while _busy and time.monotonic() < deadline:
        time.sleep(0.01)


def _mark(device: torch.device) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # a wait for it sleeps, and does not spin
    event.record(torch.cuda.current_stream(device))
    return event


def _beside_compute(job: Callable[[], object], device: torch.device, ready: torch.cuda.Event) -> object:
    with _own_stream(device):
        ready.synchronize()
        result = job()
        _mark(device).synchronize()
    return result


@contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device), torch.cuda.stream(_stream_of(threading.get_ident(), device)):
        yield


@cache
def _stream_of(thread: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
