"""The tables in what nccl-tests printed, in any of its formats since 2017."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import mode
from typing import NamedTuple

# What mpirun puts before a line, and what NCCL logs into the middle of one.
_PREFIX = re.compile(r"\[\d+,\d+\] ?<std\w+>:")
_LOG = re.compile(r"[a-z][\w.-]{0,99}:\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN).*", re.IGNORECASE)
_TYPE = r"u?int\d*|char|half|float|double|bfloat16|f8e\w+"
_FIGURE = r"-1|\d{1,15}(?:\.\d{1,9})?(?:e[-+]\d\d)?|N/A"
_ROW = re.compile(
    rf"(?<![\w.,])(?P<size>\d{{1,15}}) +(?P<count>\d{{1,15}}) +(?P<type>{_TYPE})(?: +(?P<operation>[a-z]+))?"
    rf"(?P<figures>(?: +(?:{_FIGURE})(?!\S)){{4,}})"
)
_RANK = re.compile(r"Rank +(\d{1,9})(?: +Group +(\d{1,9}))?(?: +Pid +\d+)? +on +(\S+) +device")
_PROGRAM = re.compile(
    r"\b(all_reduce|all_gather|reduce_scatter|alltoallv?|broadcast|gather|hypercube|reduce|scatter|sendrecv)_perf"
)
_OPENING = re.compile(rf"nThread|Using devices|{_RANK.pattern}|{_PROGRAM.pattern}")


class Row(NamedTuple):
    """One message size. Its time and bandwidths are those out of place."""

    line: int
    size: int
    elements: int
    type: str
    operation: str  # "none" where nothing is reduced
    root: int  # -1 where there is none
    time: float  # in microseconds, or before 2019 in milliseconds
    algbw: float  # in GB/s
    busbw: float
    checks: Sequence[str]  # the wrong elements out of place and in place: a number, or N/A


class Rank(NamedTuple):
    number: int  # within its group
    group: int
    host: str


@dataclass(frozen=True)
class Table:
    """One pass through the message sizes."""

    program: str | None  # without _perf, if the text names it
    ranks: frozenset[Rank]
    has_cpu_times: bool  # -C 1 prints how long the call took to return, in place of the collective's time
    rows: Sequence[Row]


@dataclass
class _Launch:
    """The lines of one start of a program."""

    program: str | None = None
    ranks: set[Rank] = field(default_factory=set)
    has_cpu_times: bool = False
    rows: dict[int, re.Match[str]] = field(default_factory=dict)  # by line

    def tables(self) -> Iterator[Table]:
        """Several types, operations or cycles each go through the sizes again."""
        # A row has an even number of figures after its root, which older formats leave out.
        width = mode(len(match["figures"].split()) for match in self.rows.values())
        rows = [row for line, match in self.rows.items() if (row := _row(line, match, width))]
        starts = [
            place
            for place, (before, row) in enumerate(itertools.pairwise(rows), 1)
            if row.size < before.size or (row.type, row.operation) != (before.type, before.operation)
        ]
        for start, end in itertools.pairwise([0, *starts, len(rows)] if rows else []):
            yield Table(self.program, frozenset(self.ranks), self.has_cpu_times, rows[start:end])


def tables_in(text: str) -> list[Table]:
    launches = [_Launch()]
    for number, line in _lines(text):
        launch = launches[-1]
        if row := _ROW.search(line):
            launch.rows[number] = row
            continue
        if launch.rows and _OPENING.search(line) and "concluded" not in line:
            launches.append(launch := _Launch())
        # A line with several names, such as a shell's loop, does not say which comes next.
        if programs := set(_PROGRAM.findall(line)):
            launch.program = programs.pop() if len(programs) == 1 else None
        launch.ranks |= {Rank(int(rank), int(group or 0), host) for rank, group, host in _RANK.findall(line)}
        launch.has_cpu_times |= "cputime" in line and "busbw" in line
    return [table for launch in launches if launch.rows for table in launch.tables()]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, and joined again where a line of NCCL's log had cut it."""
    start = ""
    for number, line in enumerate(text.split("\n"), 1):
        line, logs = _LOG.subn("", _PREFIX.sub("", re.sub(r"\s", " ", line)))
        if logs:
            start += line
        else:
            yield number, start + line
            start = ""
    yield number, start


def _row(line: int, match: re.Match[str], width: int) -> Row | None:
    """Return None for a row that is empty or cut short. `width` is the usual number of figures."""
    figures = match["figures"].split()
    root = figures.pop(0) if width % 2 or figures[0] == "-1" else "-1"
    if len(figures) < 4 or {"N/A", "-1"} & {root.lstrip("-"), *figures[:3]} or not int(match["size"]):
        return None
    time, algbw, busbw = map(float, figures[:3])
    # The half that is in place starts in the middle, however many columns an option has added to each.
    checks = figures[3 :: max(4, width // 2)]
    size, elements, operation = int(match["size"]), int(match["count"]), match["operation"] or "none"
    return Row(line, size, elements, match["type"], operation, int(float(root)), time, algbw, busbw, checks)
