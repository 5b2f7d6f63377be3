"""Where each rank is, and whether they are all waiting for each other."""

import os
import re
import time
from contextlib import suppress

import psutil

from bench.errors import listed, plural
from bench.system.clock import Deadline
from bench.verify.twin.frames import is_script
from bench.verify.twin.mailbox import END, STACK, Mailbox
from bench.verify.twin.messages import FOR_TWIN, Position
from bench.verify.twin.positions import DUMP_STACK, read_position

_SECONDS_IDLE = 3.0
_MOST_CPU_SECONDS_WHILE_IDLE = 0.1


class Whereabouts:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self.positions: dict[int, Position] = {}
        self.moved_at = time.monotonic()
        self._idle, self._cpu_seconds = Deadline(_SECONDS_IDLE), 0.0

    @property
    def world_size(self) -> int:
        return self.positions[0].world_size if 0 in self.positions else 0

    def look(self) -> None:
        for rank in range(self.world_size or 1):
            if (position := read_position(self._mailbox, rank)) and position != self.positions.get(rank):
                self.positions[rank], self.moved_at = position, time.monotonic()
                self._idle = Deadline(_SECONDS_IDLE)

    def has_ended(self, rank: int) -> bool:
        return self._mailbox.has(f"{END}.rank{rank}") or not psutil.pid_exists(self.positions[rank].pid)

    def are_all_waiting(self) -> bool:
        """Each is in a collective or has ended, and not all are at one place."""
        if not 0 < self.world_size == len(self.positions):
            return False
        going = {rank: position for rank, position in self.positions.items() if not self.has_ended(rank)}
        places = {(p.step, p.operation, p.line) for p in going.values()}
        is_apart = len(places) > 1 or 0 < len(going) < self.world_size
        return is_apart and all(position.is_inside for position in going.values())

    def are_deadlocked(self) -> bool:
        """Call it often. A rank that is in a forward pass may still be computing."""
        if not (self._idle.has_passed() and self.are_all_waiting()):
            return False
        before, self._cpu_seconds = self._cpu_seconds, self._used_cpu_seconds()
        self._idle = Deadline(_SECONDS_IDLE / 3)
        return abs(self._cpu_seconds - before) < _MOST_CPU_SECONDS_WHILE_IDLE

    def is_one_held_by_the_probe(self) -> bool:
        return any(p.operation == FOR_TWIN and p.is_inside for p in self.positions.values())

    def describe(self) -> str:
        places: dict[str, list[int]] = {}
        for rank in range(self.world_size):
            places.setdefault(self._place(rank), []).append(rank)
        return "; ".join(
            f"{'each of ranks' if len(ranks) > 1 else 'rank'} {listed(ranks)} {place}"
            for place, ranks in places.items()
        )

    def _place(self, rank: int) -> str:
        if (position := self.positions.get(rank)) is None:
            return "is not yet in init_process_group"
        during = f"after {plural(position.step, 'update')}"
        if position.is_inside:
            return f"is in {position.operation} at {position.line}, {during}"
        if self.has_ended(rank):
            return f"has ended, {during}"
        return f"is at {self._present_line(rank) or position.line}, in no collective, {during}"

    def _present_line(self, rank: int) -> str | None:
        with suppress(OSError):
            os.kill(self.positions[rank].pid, DUMP_STACK)
            time.sleep(0.2)
            dump = (self._mailbox.folder / f"{STACK}.{rank}").read_text(errors="replace")
            frames = re.findall(r'File "(.+)", line (\d+)', dump.rpartition("most recent call first")[2])
            return next(
                (f"{file.rpartition(os.sep)[2]}:{line}" for file, line in frames if is_script(file)), None
            )
        return None

    def _used_cpu_seconds(self) -> float:
        seconds = 0.0
        for position in self.positions.values():
            with suppress(psutil.Error):
                process = psutil.Process(position.pid)
                seconds += sum(sum(member.cpu_times()[:4]) for member in (process, *process.children(True)))
        return seconds
