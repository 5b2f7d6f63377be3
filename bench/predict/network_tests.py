"""A network as a collective has measured it: from the record of `network`, or from the output of nccl-tests.

Users paste that output whole, in any of its formats since 2017. It is cut into tables, one for each pass
through the message sizes. Each is judged by whether its collective is one that training uses, and the usable
one on the most nodes stands for the network.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median, mode
from typing import NamedTuple

from bench.errors import BadInput, format_error, listed, plural
from bench.predict.cluster import ring_hops, tree_hops
from bench.records import READ_ERRORS
from bench.records.network import NetworkRecord

# Below this a message's time is mostly latency, and above the second mostly bandwidth.
_SMALL_BYTES, _LARGE_BYTES = 2**16, 2**20
_ROUNDING = 0.005  # of a bandwidth, as it is printed
_MOST_DISAGREEMENT = 1.15  # between the times of two tests that count as repeats
# The collectives that training uses, with the times that each passes its array around a ring.
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
_ELEMENT_BYTES = {"half": 2, "bfloat16": 2, "float": 4, "double": 8}
_ELEMENT_BYTES |= {f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (32, 64)}
_RERUN = "Run all_reduce_perf -b 8 -e 1G -f 2 on three nodes or more, and save all that it prints."
_WRONG = "That test counted wrong elements. Do not train on that cluster."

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


@dataclass(frozen=True)
class MeasuredNetwork:
    """What an all-reduce took on some nodes, and the rate and the latency that follow from it."""

    nodes: int
    ranks: int
    seconds: dict[int, float]  # by the message's bytes
    transport: str = "nccl"
    is_emulated: bool = False
    cautions: Sequence[str] = ()
    doubts: Sequence[str] = ()  # cautions that belong in the answer itself

    @property
    def latency(self) -> float | None:
        """Return the seconds of one hop between nodes, if a message was small enough to show them."""
        hops = tree_hops(self.nodes) if self.transport == "nccl" else ring_hops(self.nodes)
        return self._least_seconds / hops if hops and self._least_seconds else None

    @property
    def bytes_per_second(self) -> float:
        """Return the bus bandwidth that large messages approach."""
        size, seconds = max(self.seconds.items())
        sending = max(seconds - self._least_seconds, seconds / 2)
        return 2 * (1 - 1 / self.ranks) * size / sending

    @property
    def _least_seconds(self) -> float:
        small = min(_SMALL_BYTES, max(self.seconds) / 64)
        return min((seconds for size, seconds in self.seconds.items() if size <= small), default=0)


def of_network_record(text: str, path: Path) -> MeasuredNetwork:
    named = f"measured={path}"
    if '"nccl_version"' in text and '"collectives"' not in text:
        raise BadInput(f"{named} is the JSON of nccl-tests. Give the text that it printed.")
    try:
        record = NetworkRecord.from_json(json.loads(text), path)
        seconds = {row.bytes: row.seconds for row in record.collectives if row.collective == "all_reduce"}
        ranks = sum(host.ranks for host in record.hosts)
        if not seconds or ranks < 2:
            raise ValueError("it has no all-reduce between two ranks or more")
    except READ_ERRORS as error:
        why = format_error(error)
        raise BadInput(f"{named} is not a whole network.json: {why}. Run network again.") from error
    cautions, doubts = [], []
    if record.outliers:
        names = listed(dict.fromkeys(outlier.name for outlier in record.outliers))
        cautions.append(f"{names} stood out in that test, so a mended cluster may be faster.")
    if record.origin == "local":
        doubts.append("That test's hosts were all on one machine, so it measured no real network.")
    if record.wrong:
        doubts.append(_WRONG)
    transport = "nccl" if record.transport == "nccl" else "gloo"
    is_emulated = record.origin == "emulated"
    return MeasuredNetwork(len(record.hosts), ranks, seconds, transport, is_emulated, cautions, doubts)


class _SizeRow(NamedTuple):
    """One message size in the output of nccl-tests. Its time and bandwidths are those out of place."""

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


@dataclass
class _Output:
    """What one start of a program printed."""

    program: str | None = None  # without _perf, if the text names it
    ranks: set[tuple[int, int, str]] = field(default_factory=set)  # each one's group, number and host
    has_cpu_times: bool = False  # -C 1 prints the time until the call returned, and not the collective's
    matches: dict[int, re.Match[str]] = field(default_factory=dict)  # its rows, by line

    def tables(self) -> list[list[_SizeRow]]:
        """Return the rows in tables. Each type, operation or cycle goes through the sizes again."""
        width = mode(len(match["figures"].split()) for match in self.matches.values())
        rows = list(filter(None, (_parse_row(line, match, width) for line, match in self.matches.items())))
        tables = [[row] for row in rows[:1]]
        for before, row in itertools.pairwise(rows):
            if row.size < before.size or (row.type, row.operation) != (before.type, before.operation):
                tables.append([])
            tables[-1].append(row)
        return tables


class _NcclTest(NamedTuple):
    """A table that can stand for the network."""

    line: int
    collective: str
    network: MeasuredNetwork
    relevance: tuple[int, ...]  # the most for the largest layout, and then for a gradient's own collective

    def __str__(self) -> str:
        return f"{8e-9 * self.network.bytes_per_second:,.4g} Gbit/s from line {self.line}"


class _Unusable(Exception):
    """A table says nothing of training's exchange. The message says why, and follows the table's name."""


def is_nccl_tests(text: str) -> bool:
    return "busbw" in text or bool(_tables_in(text))


def of_nccl_tests(text: str, named: str, gpus: int) -> MeasuredNetwork:
    """Read the test on the most nodes, of those in the text. `gpus` is for one that lists no hosts."""
    tables = _tables_in(text)
    tests, unusable = list[_NcclTest](), dict[str, int]()
    for output, rows in tables:
        try:
            tests.append(_test_of(output, rows, gpus))
        except _Unusable as reason:
            unusable.setdefault(str(reason), rows[0].line)
    if not tests:
        raise BadInput(f"{named} {next(iter(unusable), 'has no row with a bus bandwidth')}. {_RERUN}")
    chosen = _most_relevant(tests, named)
    cautions, doubts = [], list(chosen.network.doubts)
    if len(tables) > 1:
        cautions = [
            f"Of its {len(tables)} tests, the {chosen.collective} from line {chosen.line} was used, as "
            "the usable one on the most nodes and ranks.",
            *(f"The test from line {line} {reason}." for reason, line in unusable.items()),
        ]
    if re.search(r"Test (?:NCCL |CUDA )?failure", text):
        doubts.append("nccl-tests reported a failure. Find its cause before you rely on this.")
    # Before the column was called #wrong, it held the largest error, as in 2e-07.
    count = re.compile(r"[1-9].*" if "#wrong" in text else r"[1-9]\d*")
    checks = (check for _, rows in tables for row in rows for check in row.checks)
    if re.search(r"Out of bounds values\s*:\s*[1-9]", text) or any(map(count.fullmatch, checks)):
        doubts.append(_WRONG)
    return replace(chosen.network, cautions=cautions, doubts=doubts)


def _tables_in(text: str) -> list[tuple[_Output, list[_SizeRow]]]:
    outputs = [_Output()]
    for number, line in _lines(text):
        row = _ROW.search(line)
        if row:
            outputs[-1].matches[number] = row
            continue
        if outputs[-1].matches and _OPENING.search(line) and "concluded" not in line:
            outputs.append(_Output())
        output, programs = outputs[-1], set(_PROGRAM.findall(line))
        if programs:  # a line with several names, such as a shell's loop, does not say which comes next
            output.program = programs.pop() if len(programs) == 1 else None
        output.ranks |= {(int(group or 0), int(rank), host) for rank, group, host in _RANK.findall(line)}
        output.has_cpu_times |= "cputime" in line and "busbw" in line
    return [(output, rows) for output in outputs if output.matches for rows in output.tables()]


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


def _parse_row(line: int, match: re.Match[str], width: int) -> _SizeRow | None:
    """Return None for a row that is empty or cut short. `width` is the usual number of figures."""
    figures = match["figures"].split()
    # A row has an even number of figures after its root, which older formats leave out.
    root = figures.pop(0) if width % 2 or figures[0] == "-1" else "-1"
    if len(figures) < 4 or {"N/A", "-1"} & {root.lstrip("-"), *figures[:3]} or not int(match["size"]):
        return None
    time, algbw, busbw = map(float, figures[:3])
    # The half that is in place starts in the middle, however many columns an option has added to each.
    checks = figures[3 :: max(4, width // 2)]
    size, count, operation = int(match["size"]), int(match["count"]), match["operation"] or "none"
    return _SizeRow(line, size, count, match["type"], operation, int(float(root)), time, algbw, busbw, checks)


def _most_relevant(tests: Sequence[_NcclTest], named: str) -> _NcclTest:
    """Choose a test, but not among like ones that disagree, since only the user knows which still holds."""
    chosen = max(tests, key=lambda test: (test.relevance, max(test.network.seconds)))
    for other in tests:
        size = max(other.network.seconds.keys() & chosen.network.seconds.keys(), default=0)
        if other.relevance == chosen.relevance and size >= _LARGE_BYTES:
            quicker, slower = sorted(test.network.seconds[size] for test in (chosen, other))
            if slower > _MOST_DISAGREEMENT * quicker:
                raise BadInput(
                    f"{named} has several tests on {plural(chosen.network.nodes, 'node')} that disagree: "
                    f"{chosen}, and {other}. Keep only the one that describes the cluster as it is now."
                )
    return chosen


def _test_of(output: _Output, rows: Sequence[_SizeRow], gpus: int) -> _NcclTest:
    """Turn a table into the times of an all-reduce on known nodes, or raise `_Unusable`."""
    largest, program = rows[-1], output.program
    if program and program not in _PASSES:
        raise _Unusable(f"is from {program}_perf, a collective that data-parallel training does not use")
    if largest.size < _LARGE_BYTES:
        raise _Unusable("has no message of 1 MiB or more, so it shows no bandwidth")
    if not (largest.algbw and largest.busbw):
        raise _Unusable("has no bus bandwidth, as when only one rank ran")
    # The figures that are printed are the first group's.
    first_group = [(rank, host) for group, rank, host in output.ranks if not group]
    hosts = dict(first_group)
    if len(hosts) < len(first_group):
        raise _Unusable("lists one rank on several hosts, so none used the network. Build it with MPI=1")
    if set(hosts.values()) & {host for group, _, host in output.ranks if group}:
        raise _Unusable("ran in several groups, so it shows a part of a host's link. Unset NCCL_TESTS_SPLIT")
    if largest.root >= 0:
        others = "broadcast_perf, gather_perf or scatter_perf"
        names = others if largest.operation == "none" else "reduce_perf"
        raise _Unusable(f"has a root rank, as from {names}, and training's collectives have none")
    collective, doubts = program or _collective_of(largest, len(hosts)), []
    if collective == "all_gather" and not program:
        doubts.append("That output names no program. It was read as all_gather_perf's, not alltoall_perf's.")
    if hosts and _fits(largest, collective, len(hosts)):
        ranks, nodes = len(hosts), len(set(hosts.values()))
    else:
        ranks = _ranks_by_the_figures(largest, collective, max(hosts, default=0) + 1)
        nodes = -(-ranks // gpus)
        doubts.append(
            f"That output does not list all its hosts. Its figures suggest {plural(ranks, 'rank')}, which "
            f"with gpus={gpus} were taken to be on {plural(nodes, 'node')}: correct gpus if they were not."
        )
    times = _seconds_by_size(rows, output.has_cpu_times)
    seconds = {size: 2 / _PASSES[collective] * time for size, time in times.items()}
    network = MeasuredNetwork(nodes, max(2, ranks), seconds, doubts=doubts)
    is_usual = largest.type == "float" and largest.operation in ("sum", "none")
    relevance = nodes, network.ranks, collective == "all_reduce", is_usual
    return _NcclTest(rows[0].line, collective, network, relevance)


def _collective_of(row: _SizeRow, listed_ranks: int) -> str:
    """Tell the collective by its columns, since nccl-tests prints its name only since 2025."""
    # All-to-all and send-receive cannot run in place, so they check only the other half of a row.
    is_checked = [check != "N/A" for check in row.checks]
    if row.operation == "none":
        has_shares = row.size >= 2 * row.elements * _ELEMENT_BYTES.get(row.type, 1)
        if is_checked == [True, True] and has_shares and row.busbw < row.algbw:
            return "all_gather"
        raise _Unusable(
            "reduces nothing and does not name its program, so it may be from alltoall_perf or another "
            "collective that training does not use. If it is from all_gather_perf, write that name above it"
        )
    if row.busbw == row.algbw and (listed_ranks != 2 or is_checked == [True, False]):
        raise _Unusable(
            "has a busbw that equals its algbw, as from sendrecv_perf, which training does not use. An "
            "all-reduce has that only on two ranks; if it is one, write all_reduce_perf above it"
        )
    return "all_reduce" if row.busbw >= row.algbw else "reduce_scatter"


def _fits(row: _SizeRow, collective: str, ranks: int) -> bool:
    """Return whether busbw = algbw * passes * (n - 1) / n, as far as their digits can tell."""
    expected = _PASSES[collective] * (1 - 1 / ranks) * row.algbw
    return abs(expected - row.busbw) <= 4 * _ROUNDING + 0.002 * row.busbw


def _ranks_by_the_figures(row: _SizeRow, collective: str, least: int) -> int:
    """Solve the equation of `_fits` for n. The list of ranks shows that there were at least `least`."""
    own_share = 1 - row.busbw / row.algbw / _PASSES[collective]
    if own_share < _ROUNDING / row.algbw:
        raise _Unusable("does not say how many ranks ran. Paste all of it, with its list of ranks")
    ranks = max(round(1 / own_share), least, 2)
    if not _fits(row, collective, ranks):
        raise _Unusable(
            f"has a busbw of {row.busbw / row.algbw:.2f} times its algbw, which no {collective} on "
            f"{ranks} ranks has, so it is from another collective"
        )
    return ranks


def _seconds_by_size(rows: Sequence[_SizeRow], has_cpu_times: bool) -> dict[int, float]:
    """Take the printed times where they agree with algbw, and otherwise what algbw implies."""
    largest = rows[-1]
    implied, leeway = 1e-9 * largest.size / largest.algbw, 0.02 + 2 * _ROUNDING / largest.algbw
    units = (unit for unit in (1e-6, 1e-3) if abs(unit * largest.time / implied - 1) <= leeway)
    unit = None if has_cpu_times else next(units, None)
    found: dict[int, list[float]] = {}
    for row in rows:
        if unit and row.time:
            found.setdefault(row.size, []).append(unit * row.time)
        elif row.algbw >= 20 * _ROUNDING or row is largest:
            found.setdefault(row.size, []).append(1e-9 * row.size / row.algbw)
    return {size: median(times) for size, times in found.items()}
