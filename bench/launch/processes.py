"""Starts one launcher's processes, reports their status, and sees that none outlives it.

Workers are forked from the launcher, which has imported torch and read the data but started no threads.
So a run of any size pays for the import once, and its ranks share one copy of the data.
"""

import mmap
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

import psutil

from bench.errors import format_error
from bench.launch.log import Log, LogWriter
from bench.system.processes import die_with_parent, name_process
from bench.system.signals import STOP_SIGNALS, stop_signals_deferred

NAME_VARIABLE = "LOCKSTEP_PROCESS"  # tells which process of a run a program is
# A worker's stages in their order, with the words for them. The middle ones come again for each step.
ACTIVITIES = {
    "start-up": "starting",
    "data": "loading the data of step {}",
    "forward": "in the forward pass of step {}",
    "backward": "in the backward pass of step {}",
    "exchange": "in the exchange of step {}",
    "optimizer": "in the update of step {}",
    "bookkeeping": "between steps, after step {}",
    "end": "done with training",
    "network": "testing the network",
}
STAGES = tuple(ACTIVITIES)


class Explained(Exception):
    """Ends a worker with an error that says it all, so that its log gets no traceback."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class WorkerPipe:
    """A worker's way to its launcher, for messages and for where in its work it is."""

    def __init__(self, pipe: Connection, status: "ProcessStatus") -> None:
        self._pipe = pipe
        self._status = status
        # The step and the stage, in shared memory: it costs the step nothing, and shows a frozen worker too.
        self.position = memoryview(mmap.mmap(-1, 16)).cast("q")

    def __call__(self, message: object = None) -> None:
        """Send a message. Any message, even None, counts as progress."""
        self._pipe.send(message)

    def log(self, name: str, content: bytes) -> None:
        """Add to the log of a process that the worker has started itself."""
        self(_Logged(name, content))

    def report(self, error: BaseException) -> None:
        """Say why the worker is about to fail."""
        kind = type(error).__name__
        self(replace(self._status, error=format_error(error), error_kind=kind, error_at=time.time()))

    def entering(self, stage: str, step: int | None = None) -> None:
        """Note that the worker has come to one of the `STAGES`."""
        if step is not None:
            self.position[0] = step
        self.position[1] = STAGES.index(stage)


@dataclass(frozen=True)
class _Logged:
    name: str
    content: bytes


@dataclass(frozen=True)
class Process:
    """A process to start: a worker, whose body is a function, or a program, whose body is a command."""

    name: str
    host: int
    body: Callable[[WorkerPipe], None] | Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    enter_host: Callable[[], None] | None = None  # moves it into an emulated host or a sandbox
    unset: Sequence[str] = ()  # variables that it must not inherit
    standard_input: int | None = None  # a descriptor, in place of the launcher's own input


@dataclass
class ProcessStatus:
    """What a launcher knows of one process."""

    name: str
    host: int
    is_worker: bool
    exitcode: int | None = None  # negative for a signal
    error: str | None = None
    error_at: float = 0
    error_kind: str = ""  # the name of the error's class
    # The rest costs time to find out, and so is only in a detailed status.
    step: int = 0
    stage: int = 0
    stopped: bool = False  # as by SIGSTOP
    unacknowledged: list[str] = field(default_factory=list)  # the addresses that do not answer its packets


class _Child:
    """A process that has been started, with the launcher's ends of its pipes."""

    def __init__(self, process: Process, log: Log) -> None:
        context = multiprocessing.get_context("fork")
        self.log = log
        # A child that ends with an exception sends this back, with the error in it.
        self.known = ProcessStatus(process.name, process.host, is_worker=callable(process.body))
        self.reader, writer = context.Pipe(duplex=False)
        self._pipe = WorkerPipe(writer, self.known)
        self.handle = context.Process(target=self._main, args=[process], name=process.name)
        with writer, log.inlet:
            self.handle.start()

    def status(self, exitcode: int | None, detailed: bool) -> ProcessStatus:
        status = replace(self.known, exitcode=exitcode)
        if detailed and exitcode is None and self.handle.pid:
            status.step, status.stage = self._pipe.position
            with suppress(psutil.Error):
                state = psutil.Process(self.handle.pid).status()
                status.stopped = state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            status.unacknowledged = _unacknowledged_addresses(self.handle.pid)
        return status

    def _main(self, process: Process) -> NoReturn:
        """In the forked child: set it up as `process` says, run its body, and exit."""
        try:
            die_with_parent()
            os.setsid()  # Ctrl-C reaches only the launcher, and one signal ends this one with its children
            for stop in STOP_SIGNALS:
                signal.signal(stop, signal.SIG_DFL)
            # Line by line, and also what C++ writes. Never closed: it is the output until the process exits.
            output = self.log.inlet.fileno()
            sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1, encoding="utf-8", errors="replace")
            os.dup2(output, 1)
            os.dup2(output, 2)
            if process.standard_input is not None:
                os.dup2(process.standard_input, 0)
            name_process(process.name)
            for name in process.unset:
                del os.environ[name]
            os.environ.update(process.environment, **{NAME_VARIABLE: process.name})
            tempfile.tempdir = None  # to be read from the environment again
            if process.enter_host:
                process.enter_host()
            if not callable(process.body):
                os.execvp(process.body[0], list(process.body))
            process.body(self._pipe)
        except BaseException as error:
            if not isinstance(error, Explained):
                with suppress(OSError):
                    traceback.print_exc()
            self._pipe.report(error.error if isinstance(error, Explained) else error)
            os._exit(1)
        # Without Python's own exit, where BytePS would wait for the other ranks.
        os._exit(0)


class LocalProcesses:
    """The running processes of this launcher. They block unless `poll` or `statuses` drains their pipes."""

    def __init__(
        self, children: list[_Child], write_log: LogWriter, receive: Callable[[object], None]
    ) -> None:
        self._children = children
        self._write_log = write_log
        self._receive = receive

    def start(self, process: Process) -> None:
        """Start one more process, which ends with the others."""
        log = Log(partial(self._write_log, process.name))
        with stop_signals_deferred():
            self._children.append(_Child(process, log))

    def poll(self, timeout: float) -> bool:
        """Log the output, and pass on the workers' messages. Return whether there were any messages."""
        logs = {c.log.outlet.fileno(): c.log for c in self._children if not c.log.outlet.closed}
        senders = {child.reader: child for child in self._children if not child.reader.closed}
        ready = wait([*senders, *logs], timeout)
        for descriptor in logs.keys() & ready:
            logs[descriptor].read()
        received = False
        for child in (child for reader, child in senders.items() if reader in ready):
            while child.reader.poll():
                try:
                    message = child.reader.recv()
                except (EOFError, OSError):
                    child.reader.close()
                    break
                received = True
                if isinstance(message, ProcessStatus):
                    child.known = message
                elif isinstance(message, _Logged):
                    self._write_log(message.name, message.content)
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
        return next(child.log for child in self._children if child.known.name == name).ending()


@contextmanager
def started(
    processes: Sequence[Process], write_log: LogWriter, receive: Callable[[object], None] = lambda _: None
) -> Iterator[LocalProcesses]:
    """Start the processes, and kill them afterwards. `receive` is called with each message of a worker's."""
    children: list[_Child] = []
    try:
        running = LocalProcesses(children, write_log, receive)
        for process in processes:
            running.start(process)
        yield running
    finally:
        with stop_signals_deferred():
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


def _unacknowledged_addresses(pid: int) -> list[str]:
    """Return the addresses to which the process has sent bytes that are not acknowledged."""
    open_files, found = set(), set()
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                open_files.add(str(descriptor.readlink()))
        for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]:
            _, _, remote, _, queues, _, _, _, _, inode, *_ = line.split()
            if f"socket:[{inode}]" in open_files and int(queues.partition(":")[0], 16):
                found.add(socket.inet_ntoa(int(remote.partition(":")[0], 16).to_bytes(4, sys.byteorder)))
    return sorted(found)
