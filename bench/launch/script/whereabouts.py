"""Knows where each rank of a script is, and whether they are all waiting for each other.

Each rank keeps its position in a file: the line and the collective that it last entered or left. The ranks
are deadlocked if all wait at different places, none has moved for a while, and none uses the CPU.
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from bench import simulator
from bench.errors import RunFailure, listed, plural
from bench.probe.frames import is_script
from bench.probe.mailbox import END, QUIT, STACK, Mailbox
from bench.probe.positions import COLLECTIVES, DUMP_STACK, Position, Waiter, read_position
from bench.system.processes import Deadline

_SECONDS_IDLE = 3.0
# A rank whose GPU computes looks just like one whose GPU waits, so they get longer.
_SECONDS_IDLE_OVER_NCCL = 30.0
_MOST_CPU_SECONDS_WHILE_IDLE = 0.1


class Whereabouts:
    """The ranks' positions. `outer_pid` turns the id by which a rank knows itself into the launcher's."""

    def __init__(
        self,
        mailbox: Mailbox,
        outer_pid: Callable[[int], int | None],
        has_nccl: bool,
        seated: range | None = None,
    ) -> None:
        """`seated` are the ranks that run here, if that is not left to the script."""
        self._seated = seated
        self._mailbox = mailbox
        self._outer_pid = outer_pid
        self._has_nccl = has_nccl
        self._patience = _SECONDS_IDLE_OVER_NCCL if has_nccl else _SECONDS_IDLE
        self.positions: dict[int, Position] = {}
        self.moved_at = time.monotonic()
        self._idle = Deadline(self._patience)
        self._cpu_seconds = 0.0

    @property
    def world_size(self) -> int:
        """The number of ranks, or 0 until rank 0 has begun to join them."""
        return self.positions[0].world_size if 0 in self.positions else 0

    def look(self) -> None:
        """Read the positions anew."""
        for rank in self._seated or range(self.world_size or 1):
            position = read_position(self._mailbox, rank)
            if position and position != self.positions.get(rank):
                self.positions[rank] = position
                self.moved_at = time.monotonic()
                self._idle = Deadline(self._patience)

    def finished(self, steps: int) -> list[int]:
        """Return the ranks that have made all the steps."""
        ends = ((rank, f"{END}.rank{rank}") for rank in range(self.world_size))
        return [rank for rank, end in ends if self._mailbox.has(end) and self._mailbox.read(end)[0] == steps]

    def has_ended(self, rank: int) -> bool:
        return self._mailbox.has(f"{END}.rank{rank}") or not self._process(rank)

    def how_it_quit(self, rank: int) -> str | None:
        """Return how a rank that has ended left its training, or None if it came to the end of it."""
        if self._mailbox.has(f"{QUIT}.rank{rank}"):
            return str(self._mailbox.read(f"{QUIT}.rank{rank}"))
        if self._mailbox.has(f"{END}.rank{rank}") or rank not in self.positions:
            return None
        return f"without Python's own shutdown, after {self.positions[rank].line}"

    def are_all_waiting(self) -> bool:
        """Return whether each rank is in a collective or has ended, and not all are at one place."""
        if not 0 < self.world_size == len(self.positions):
            return False
        going = {rank: position for rank, position in self.positions.items() if not self.has_ended(rank)}
        places = {(p.step, p.operation, p.line) for p in going.values()}
        is_apart = len(places) > 1 or 0 < len(going) < self.world_size
        return is_apart and all(position.is_inside for position in going.values())

    def are_deadlocked(self) -> bool:
        """Return whether all wait, and have used no CPU between two looks. Call it often.

        A position alone would not do: a rank that is in a forward pass may still be computing.
        Raise `RunFailure` for a deadlock that may be the simulator's doing.
        """
        if not (self._idle.has_passed() and self.are_all_waiting()):
            return False
        before = self._cpu_seconds
        self._cpu_seconds = self._used_cpu_seconds()
        self._idle = Deadline(_SECONDS_IDLE / 3)
        if abs(self._cpu_seconds - before) >= _MOST_CPU_SECONDS_WHILE_IDLE:
            return False
        if self._might_real_gpus_go_on():
            raise RunFailure(
                f"{simulator.GAP} a script on past a collective that is still waiting, as real GPUs do. So "
                f"this deadlock may be Lockstep's doing and not the script's: {self.describe()}. Check it on "
                "real GPUs, or have all ranks make their collectives in one order."
            )
        return True

    def _might_real_gpus_go_on(self) -> bool:
        """Return whether a rank that the simulator holds could have gone on to what its peers wait for.

        A real GPU queues the kernels behind a collective, while a simulated one makes the host wait. That
        matters only to a later call that would not queue behind it too: one over gloo, or in another stream.
        """
        waiters = {position.waiter for position in self.positions.values()}
        is_mixed = Waiter.SIMULATED_STREAM in waiters and Waiter.HOST in waiters
        is_anybody_gone = any(self.has_ended(rank) for rank in self.positions)
        return (is_mixed or Waiter.SIMULATED_SIDE_STREAM in waiters) and not is_anybody_gone

    def describe(self) -> str:
        """Return where each rank is, in words."""
        places: dict[str, list[int]] = {}
        for rank in self._seated or range(self.world_size):
            places.setdefault(self._place(rank), []).append(rank)
        return "; ".join(
            f"{'each of ranks' if len(ranks) > 1 else 'rank'} {listed(ranks)} {place}"
            for place, ranks in places.items()
        )

    def _place(self, rank: int) -> str:
        position = self.positions.get(rank)
        if position is None:
            return "is not yet in init_process_group"
        during = f"after {plural(position.step, 'update')}"
        if position.is_inside:
            return f"is in {position.operation} at {position.line}, {during}"
        if self.has_ended(rank):
            how = self.how_it_quit(rank) if position.step else None
            return f"has ended early, {how}, {during}" if how else f"has ended, {during}"
        where = f"is at {self._present_line(rank) or position.line}"
        return f"{where}, {during}" if self._seated else f"{where}, in no collective, {during}"

    def _present_line(self, rank: int) -> str | None:
        """Have a rank dump its stack, and return the innermost line of the script in that."""
        process = self._process(rank)
        if not process:
            return None
        with suppress(OSError):
            os.kill(process.pid, DUMP_STACK)
            time.sleep(0.2)
            dump = (self._mailbox.folder / f"{STACK}.{rank}").read_text(errors="replace")
            frames = re.findall(r'File "(.+)", line (\d+)', dump.rpartition("most recent call first")[2])
            for file, line in frames:
                if is_script(file):
                    return f"{file.rpartition(os.sep)[2]}:{line}"
        return None

    def _used_cpu_seconds(self) -> float:
        """Return the CPU time of the ranks and their descendants so far."""
        going = [rank for rank in self.positions if not self.has_ended(rank)]
        # NCCL's own waits spin. But ranks that are all in one kind of collective may really be at work in it.
        ignores_spinning = self._has_nccl and len({self.positions[rank].operation for rank in going}) > 1
        seconds = 0.0
        for rank, position in self.positions.items():
            process = self._process(rank)
            if process and not (ignores_spinning and position.operation in COLLECTIVES):
                with suppress(psutil.Error):
                    seconds += sum(sum(p.cpu_times()[:4]) for p in (process, *process.children(True)))
        return seconds

    def _process(self, rank: int) -> psutil.Process | None:
        with suppress(psutil.Error):
            pid = self._outer_pid(self.positions[rank].pid)
            return psutil.Process(pid) if pid else None
        return None
