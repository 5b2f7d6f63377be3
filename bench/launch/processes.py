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
from pathlib import Path
from typing import NoReturn

from bench.errors import format_error
from bench.launch.log import Log
from bench.launch.process_status import STAGES, ProcessStatus, is_stopped, unacknowledged_addresses
from bench.system.fork import die_with_parent, name_process
from bench.system.signals import STOP_SIGNALS, stop_signals_deferred

NAME_VARIABLE = "LOCKSTEP_PROCESS"  # tells which process of a run a program is


class WorkerPipe:
    """A worker's pipe to its launcher."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        # The step and the stage, in shared memory: it costs the step nothing, and shows a frozen worker too.
        self.position = memoryview(mmap.mmap(-1, 16)).cast("q")

    def __call__(self, message: object = None) -> None:
        """Any message is also a sign of progress."""
        self._pipe.send(message)

    def entering(self, stage: str, step: int | None = None) -> None:
        if step is not None:
            self.position[0] = step
        self.position[1] = STAGES.index(stage)


@dataclass(frozen=True)
class Process:
    name: str
    host: int
    # A worker is a function, and the run ends when all have returned. A service is a command.
    body: Callable[[WorkerPipe], None] | Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    enter_host: Callable[[], None] | None = None
    unset: Sequence[str] = ()  # variables that it must not inherit
    standard_input: int | None = None  # a descriptor, in place of the launcher's own input


@dataclass(frozen=True)
class _Raised:
    message: str
    at: float


class _Child:
    def __init__(self, spec: Process, log: Path) -> None:
        context = multiprocessing.get_context("fork")
        self.spec = spec
        self.raised: _Raised | None = None
        self.reader, writer = context.Pipe(duplex=False)
        self.outbox = WorkerPipe(writer)
        self.log = Log(log)
        arguments = spec, self.log.inlet.fileno(), self.outbox
        self.handle = context.Process(target=_main, args=arguments, name=spec.name)
        with writer, self.log.inlet:
            self.handle.start()

    def status(self, exitcode: int | None, detailed: bool) -> ProcessStatus:
        status = ProcessStatus(self.spec.name, self.spec.host, callable(self.spec.body), exitcode)
        if self.raised:
            status.error, status.error_at = self.raised.message, self.raised.at
        if detailed and exitcode is None and (pid := self.handle.pid):
            status.step, status.stage = self.outbox.position
            status.stopped, status.unacknowledged = is_stopped(pid), unacknowledged_addresses(pid)
        return status


class LocalProcesses:
    def __init__(self, children: Sequence[_Child], receive: Callable[[object], None]) -> None:
        self._children = children
        self._receive = receive

    def poll(self, timeout: float) -> bool:
        """Log the output, and pass on the workers' messages. Returns whether there were any messages."""
        received = False
        logs = {
            child.log.outlet.fileno(): child.log for child in self._children if not child.log.outlet.closed
        }
        ready = wait([*(child.reader for child in self._children if not child.reader.closed), *logs], timeout)
        for descriptor in logs.keys() & ready:
            logs[descriptor].read()
        for child in (child for child in self._children if child.reader in ready):
            while child.reader.poll():
                try:
                    message = child.reader.recv()
                except (EOFError, OSError):
                    child.reader.close()
                    break
                received = True
                if isinstance(message, _Raised):
                    child.raised = message
                else:
                    self._receive(message)
        return received

    def statuses(self, detailed: bool = False) -> list[ProcessStatus]:
        # Exit codes first, so that all that an ended process said is read before it is judged.
        exitcodes = {child: child.handle.exitcode for child in self._children}
        if any(code is not None for code in exitcodes.values()):
            self.poll(0)
        for child in self._children:
            child.log.read()
        return [child.status(code, detailed) for child, code in exitcodes.items()]

    def last_output(self, name: str) -> str:
        """Return the end of what a process has written, with secrets masked."""
        return next(child.log for child in self._children if child.spec.name == name).ending()


@contextmanager
def started(
    processes: Sequence[Process], logs: Path, receive: Callable[[object], None]
) -> Iterator[LocalProcesses]:
    children: list[_Child] = []
    try:
        for spec in processes:
            with stop_signals_deferred():
                children.append(_Child(spec, logs / f"{spec.name}.log"))
        yield LocalProcesses(children, receive)
    finally:
        with stop_signals_deferred():
            _kill(children)


def _main(spec: Process, output: int, outbox: WorkerPipe) -> NoReturn:
    try:
        die_with_parent()
        os.setsid()  # Ctrl-C reaches only the launcher, and one signal ends this process with its children
        for stop in STOP_SIGNALS:
            signal.signal(stop, signal.SIG_DFL)
        # Line by line, and also what C++ writes. Never closed: it is the process's output until it exits.
        sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1, encoding="utf-8", errors="replace")
        os.dup2(output, 1)
        os.dup2(output, 2)
        if spec.standard_input is not None:
            os.dup2(spec.standard_input, 0)
        name_process(spec.name)
        for name in spec.unset:
            del os.environ[name]
        os.environ.update(spec.environment, **{NAME_VARIABLE: spec.name})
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
    # Without Python's own exit, where BytePS would wait for the other ranks.
    os._exit(0)


def _kill(children: list[_Child]) -> None:
    for child in children:
        if child.handle.exitcode is None and child.handle.pid:
            child.handle.kill()
            with suppress(ProcessLookupError):
                os.killpg(child.handle.pid, signal.SIGKILL)
    for child in children:
        child.handle.join()
        child.handle.close()
        child.reader.close()
        child.log.close()
