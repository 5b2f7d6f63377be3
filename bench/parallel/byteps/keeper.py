"""A small process on each node, which runs BytePS's scheduler and servers for a script, and ends them.

A rank could not do that itself. If it is killed it cleans nothing up, and if its children died with it, one
that finishes first would take a server from a rank that has yet to receive its last sum.

Every rank, and every other keeper, holds a connection to the first node's keeper. A rank's connection ends
however the rank does. The keeper then tells the others how many operations that rank had finished, since no
later one can. Each hangs up once it has finished as many, and with the last the services end.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path

import msgspec

from bench.parallel.byteps import notices
from bench.parallel.byteps.notices import Arrival, Cutoff, Duties, NoticeLine, Premises, Tally
from bench.parallel.services import Service
from bench.system.processes import LONGEST_SLEEP, name_process, reserved_port, signal_on_parent_death
from bench.system.scratch import also_remove, scratch_folder
from bench.system.signals import STOP_SIGNALS

_SECONDS_FOR_A_CAUSE = 0.5


class RunningService:
    """A scheduler or a server that this keeper has started."""

    def __init__(self, service: Service, scratch: Path) -> None:
        self._name = service.name
        self._log = scratch / f"{service.name}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                service.command,
                env={**os.environ, **service.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=signal_on_parent_death,  # which follows this thread, the keeper's only one
            )

    def loss(self) -> str | None:
        """Return how it ended, or None while it runs."""
        status = self.process.poll()
        if status is None:
            return None
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        reason = f"BytePS's {self._name} on {socket.gethostname()} {how}."
        with suppress(OSError):
            said = self._log.read_text(errors="replace").strip()
            if said and status != -signal.SIGKILL:
                reason += f" Its output ended with:\n{said[-1000:]}"
        return reason


class Switchboard:
    """The first keeper's connections, and what it has heard on them."""

    def __init__(self, listener: socket.socket, ranks: int) -> None:
        self._listener = listener
        self._lines: dict[NoticeLine, Arrival | None] = {}  # None until it has said who it is
        self._finished: dict[NoticeLine, int] = {}
        self._ranks_left = ranks
        self._cutoff: Cutoff | None = None
        self._report: tuple[Cutoff, float] | None = None  # the first failure that was reported, and when

    @property
    def is_needed(self) -> bool:
        return self._ranks_left > 0 and (self._cutoff is None or self._cutoff.operations > 0)

    def serve_a_moment(self) -> None:
        ready = wait([self._listener, *(line.connection for line in self._lines)], LONGEST_SLEEP)
        if self._listener in ready:
            self._accept()
        for line in [line for line in self._lines if line.connection in ready]:
            received = line.receive()
            if received is None:
                self._see_off(line)
            for notice in received or ():
                if isinstance(notice, Arrival):
                    self._lines[line] = notice
                elif isinstance(notice, Tally):
                    self._finished[line] = notice.finished
                elif not self._report:
                    self._report = notice, time.monotonic()
        # A rank's death may break its neighbour's sum before it shows here, and is then the better reason.
        if self._report and (self._cutoff or time.monotonic() - self._report[1] > _SECONDS_FOR_A_CAUSE):
            self.cut_off(self._report[0])

    def cut_off(self, cutoff: Cutoff) -> None:
        """Tell everybody which operations can still finish. The first reason stands, as the cause of all."""
        self._cutoff = Cutoff(cutoff.operations, (self._cutoff or cutoff).reason)
        for line in self._lines:
            line.send(self._cutoff)

    def _accept(self) -> None:
        self._listener.setblocking(False)
        with suppress(OSError):  # until nobody is waiting
            while True:
                line = NoticeLine(self._listener.accept()[0])
                self._lines[line] = None
                if self._cutoff:
                    line.send(self._cutoff)

    def _see_off(self, line: NoticeLine) -> None:
        who = self._lines.pop(line)
        line.connection.close()
        if who and who.is_rank:
            self._ranks_left -= 1
            reason = f"{who.name} has ended or died, or its host cannot be reached."
            # The servers have every rank's part of what the first to leave had finished, so no other matters.
            if not self._cutoff:
                self.cut_off(Cutoff(self._finished.get(line, 0), reason))
        elif who:
            self.cut_off(Cutoff(0, f"{who.name} died, or its host cannot be reached."))


def main(address: str) -> None:
    """Take a folder and ports, tell the rank that started this process, and do the duties that it answers."""
    name_process("lockstep-keeper")
    # Slurm signals all of a job's processes, and a script that catches that must be able to end its step.
    # The services inherit this.
    for number in (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    with (
        scratch_folder() as scratch,
        socket.create_server((address, 0), backlog=socket.SOMAXCONN) as listener,
        reserved_port(address) as scheduler_port,
    ):
        premises = Premises(str(scratch), listener.getsockname()[1], scheduler_port)
        print(msgspec.json.encode(premises).decode(), flush=True)
        answer = sys.stdin.readline()
        if not answer:  # the job failed before it began
            return
        duties = msgspec.json.decode(answer, type=Duties)
        also_remove(scratch, duties.shared_memory)
        with _running(duties.services, scratch) as services:
            if duties.first_keeper:
                listener.close()
                _follow(duties.first_keeper, duties.name, services)
            else:
                _lead(Switchboard(listener, duties.ranks), services)


@contextmanager
def _running(services: Sequence[Service], scratch: Path) -> Iterator[list[RunningService]]:
    with ExitStack() as stack:
        running = []
        for service in services:
            running.append(RunningService(service, scratch))
            stack.callback(running[-1].process.wait)
            stack.callback(running[-1].process.kill)
        yield running


def _lead(switchboard: Switchboard, services: Sequence[RunningService]) -> None:
    while switchboard.is_needed:
        switchboard.serve_a_moment()
        for loss in filter(None, (service.loss() for service in services)):
            switchboard.cut_off(Cutoff(0, loss))


def _follow(first_keeper: tuple[str, int], name: str, services: Sequence[RunningService]) -> None:
    """Report a service's end to the first keeper, and return when that one has ended."""
    with suppress(ConnectionRefusedError):
        line = notices.connect(first_keeper, Arrival(name, is_rank=False))
        while not wait([line.connection], LONGEST_SLEEP) or line.receive() is not None:
            for loss in filter(None, (service.loss() for service in services)):
                line.send(Cutoff(0, loss))


if __name__ == "__main__":
    main(sys.argv[1])
