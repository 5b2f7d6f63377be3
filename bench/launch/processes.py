"""The processes that one launcher starts for a run. None outlives it.

Workers are forked from the launcher, which has imported torch and read the data but started no threads.
So a run of any size pays for the import once, and its ranks share one copy of the data.
"""

import mmap
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from bench.errors import format_error
from bench.launch.process_status import STAGES, ProcessStatus, is_stopped, unanswered_peers
from bench.system.fork import die_with_parent
from bench.system.signals import STOP_SIGNALS, stop_signals_held


class Outbox:
    """A worker's line to its launcher."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        # The step and the stage, in shared memory: it costs the step nothing, and shows a frozen worker too.
        self.whereabouts = memoryview(mmap.mmap(-1, 16)).cast("q")

    def __call__(self, message: object = None) -> None:
        """Any message is also a sign of progress."""
        self._pipe.send(message)

    def entering(self, stage: str, step: int | None = None) -> None:
        if step is not None:
            self.whereabouts[0] = step
        self.whereabouts[1] = STAGES.index(stage)


@dataclass(frozen=True)
class Process:
    name: str
    host: int
    # A worker is a function, and the run ends when all have returned. A service is a command.
    body: Callable[[Outbox], None] | Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    enter_host: Callable[[], None] | None = None


@dataclass(frozen=True)
class _Raised:
    message: str
    at: float


@dataclass
class _Child:
    spec: Process
    handle: BaseProcess
    messages: Connection
    outbox: Outbox
    raised: _Raised | None = None


class Crew:
    def __init__(self, children: Sequence[_Child], receive: Callable[[object], None]) -> None:
        self._children = children
        self._receive = receive

    def listen(self, patience: float) -> bool:
        """Pass on the workers' messages. Returns whether there were any."""
        heard = False
        ready = wait([child.messages for child in self._children if not child.messages.closed], patience)
        for child in (child for child in self._children if child.messages in ready):
            while not child.messages.closed and child.messages.poll():
                try:
                    message = child.messages.recv()
                except (EOFError, OSError):
                    child.messages.close()
                    break
                heard = True
                if isinstance(message, _Raised):
                    child.raised = message
                else:
                    self._receive(message)
        return heard

    def sightings(self, closely: bool = False) -> list[ProcessStatus]:
        # Statuses first, so that all that an ended process said is read before it is judged.
        statuses = [child.handle.exitcode for child in self._children]
        if any(status is not None for status in statuses):
            self.listen(0)
        found = []
        for child, status in zip(self._children, statuses, strict=True):
            sighting = ProcessStatus(child.spec.name, child.spec.host, callable(child.spec.body), status)
            if child.raised:
                sighting.error, sighting.error_at = child.raised.message, child.raised.at
            if closely and status is None and (pid := child.handle.pid):
                sighting.step, sighting.stage = child.outbox.whereabouts
                sighting.stopped, sighting.unanswered = is_stopped(pid), unanswered_peers(pid)
            found.append(sighting)
        return found


@contextmanager
def started(processes: Sequence[Process], logs: Path, receive: Callable[[object], None]) -> Iterator[Crew]:
    logs.mkdir(exist_ok=True)
    children: list[_Child] = []
    try:
        for spec in processes:
            with stop_signals_held():
                children.append(_start(spec, logs / f"{spec.name}.log"))
        yield Crew(children, receive)
    finally:
        with stop_signals_held():
            _end(children)


def _start(spec: Process, log: Path) -> _Child:
    context = multiprocessing.get_context("fork")
    messages, pipe = context.Pipe(duplex=False)
    outbox = Outbox(pipe)
    handle = context.Process(target=_live, args=(spec, log, outbox), name=spec.name)
    try:
        handle.start()
    finally:
        pipe.close()
    return _Child(spec, handle, messages, outbox)


def _live(spec: Process, log: Path, outbox: Outbox) -> NoReturn:
    try:
        die_with_parent()
        os.setsid()  # Ctrl-C reaches only the launcher, and one signal ends this process with its children
        for stop in STOP_SIGNALS:
            signal.signal(stop, signal.SIG_DFL)
        # Line by line, and also what C++ writes. Never closed: it is the process's output until it exits.
        sys.stdout = sys.stderr = log.open("a", buffering=1, encoding="utf-8", errors="replace")
        os.dup2(sys.stdout.fileno(), 1)
        os.dup2(sys.stdout.fileno(), 2)
        os.environ.update(spec.environment)
        tempfile.tempdir = None  # to be read from the environment again
        if spec.enter_host:
            spec.enter_host()
        if not callable(spec.body):
            os.execv(spec.body[0], list(spec.body))
        spec.body(outbox)
    except BaseException as error:
        raised = _Raised(format_error(error), time.time())
        with suppress(OSError):
            traceback.print_exc()
        outbox(raised)
        os._exit(1)
    # Without Python's own exit, where BytePS would wait for its peers.
    os._exit(0)


def _end(children: list[_Child]) -> None:
    for child in children:
        if child.handle.exitcode is None and child.handle.pid:
            child.handle.kill()
            with suppress(ProcessLookupError):
                os.killpg(child.handle.pid, signal.SIGKILL)
    for child in children:
        child.handle.join()
        child.handle.close()
        child.messages.close()
