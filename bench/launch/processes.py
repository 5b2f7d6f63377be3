"""Start a run's processes, watch them, and leave none behind.

Workers are forked from the launcher, which has imported torch and read the data but computed nothing.
So a run of any size pays for the import once, and its ranks share one copy of the data.
"""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import psutil

from bench.errors import RunFailure
from bench.lifetime import die_with_parent

Send = Callable[[object], None]
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Process:
    name: str
    # A worker is a function, and the run ends when all have returned. A service is a command.
    body: Callable[[Send], None] | Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    enter_host: Callable[[], None] | None = None


@dataclass(frozen=True)
class _Raised:
    at: float
    message: str


@dataclass
class _Child:
    spec: Process
    handle: BaseProcess
    messages: Connection
    log: Path
    raised: _Raised | None = None


def run_processes(
    processes: Sequence[Process], logs: Path, timeout: float, receive: Callable[[object], None]
) -> None:
    """Returns when every worker has. Raises `RunFailure` naming the first that went wrong."""
    logs.mkdir(exist_ok=True)
    children: list[_Child] = []
    try:
        for spec in processes:
            with stop_signals_held():
                children.append(_start(spec, logs / f"{spec.name}.log"))
        _watch(children, timeout, receive)
    finally:
        with stop_signals_held():
            _end(children)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Put off Ctrl-C and its kin until the block is done."""
    held: list[int] = []
    # Handlers, not a mask: a mask holds for one thread, and the signal would reach one of numpy's.
    previous = {stop: signal.signal(stop, lambda number, _: held.append(number)) for stop in STOP_SIGNALS}
    try:
        yield
    finally:
        for stop, handler in previous.items():
            signal.signal(stop, handler)
        if held:
            signal.raise_signal(held[0])


def _start(spec: Process, log: Path) -> _Child:
    context = multiprocessing.get_context("fork")
    messages, outbox = context.Pipe(duplex=False)
    handle = context.Process(target=_live, args=(spec, log, outbox), name=spec.name)
    try:
        handle.start()
    finally:
        outbox.close()
    return _Child(spec, handle, messages, log)


def _live(spec: Process, log: Path, outbox: Connection) -> NoReturn:
    try:
        die_with_parent()
        os.setsid()  # Ctrl-C reaches only the launcher, and one signal ends this process with its children
        for stop in STOP_SIGNALS:
            signal.signal(stop, signal.SIG_DFL)
        # Line by line, and also what C++ writes. Never closed: it is the process's output until it exits.
        sys.stdout = sys.stderr = log.open("w", buffering=1, encoding="utf-8", errors="replace")
        os.dup2(sys.stdout.fileno(), 1)
        os.dup2(sys.stdout.fileno(), 2)
        os.environ.update(spec.environment)
        if spec.enter_host:
            spec.enter_host()
        if not callable(spec.body):
            os.execv(spec.body[0], list(spec.body))
        spec.body(outbox.send)
    except BaseException as error:
        known = isinstance(error, RunFailure)
        summary = str(error) if known else f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        raised = _Raised(time.monotonic(), summary)
        with suppress(OSError):
            traceback.print_exc()
        outbox.send(raised)
        os._exit(1)
    # Without Python's own exit, where BytePS would wait for its peers.
    os._exit(0)


def _watch(children: list[_Child], timeout: float, receive: Callable[[object], None]) -> None:
    workers = [child for child in children if callable(child.spec.body)]
    heard_at = time.monotonic()
    while True:
        # Statuses first, so that all that an ended process said is read before it is judged.
        failed = any(child.handle.exitcode for child in children)
        finished = all(worker.handle.exitcode == 0 for worker in workers)
        if _read(children, receive, 0 if failed or finished else _POLL_SECONDS):
            heard_at = time.monotonic()
        if finished:
            return
        if failed:
            raise RunFailure(_first_cause(children, receive))
        if time.monotonic() - heard_at > timeout:
            raise RunFailure(f"No rank made progress for timeout={timeout:g} seconds. {_why_stuck(children)}")


def _why_stuck(children: list[_Child]) -> str:
    for child in (child for child in children if child.handle.exitcode is None):
        if psutil.Process(child.handle.pid).status() == psutil.STATUS_STOPPED:
            return f"{child.spec.name} was stopped, as by SIGSTOP, and the others waited for it."
    return f"If a step or the start-up takes that long, raise timeout, or else see {children[0].log.parent}."


def _read(children: list[_Child], receive: Callable[[object], None], patience: float) -> bool:
    heard = False
    ready = wait([child.messages for child in children if not child.messages.closed], patience)
    for child in (child for child in children if child.messages in ready):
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
                receive(message)
    return heard


def _first_cause(children: list[_Child], receive: Callable[[object], None]) -> str:
    """When one process dies its peers raise, and one of them may be the first to be seen."""
    time.sleep(4 * _POLL_SECONDS)
    ended = [child for child in children if child.handle.exitcode]
    _read(children, receive, 0)
    culprit = min(ended, key=lambda child: child.raised.at if child.raised else 0)
    status = culprit.handle.exitcode or 0
    if culprit.raised:
        what = f"failed: {culprit.raised.message.rstrip('.')}"
    elif status > 0:
        what = f"exited with status {status}"
    else:
        what = f"was killed by {signal.Signals(-status).name}"
        if -status == signal.SIGKILL:
            what += ", which is also what the kernel does when memory runs out"
    return f"{culprit.spec.name} {what}. Its log is {culprit.log}"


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
