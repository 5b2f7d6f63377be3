"""A network as a collective has measured it: from `network`'s record, or from the output of nccl-tests."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

from bench.errors import BadInput, format_error, listed, plural
from bench.predict.link import ring_hops, tree_hops
from bench.predict.nccl_output import Row, Table, tables_in
from bench.records import READ_ERRORS
from bench.records.network import NetworkRecord

# Below this a message's time is mostly latency, and above the second mostly bandwidth.
_SMALL_BYTES, _LARGE_BYTES = 2**16, 2**20
_ROUNDING = 0.005  # of a bandwidth, as it is printed

_MOST_DISAGREEMENT = 1.15  # between the times of two tests that count as repeats

# With the times that each passes its array around a ring.
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
_ELEMENT_BYTES = {"half": 2, "bfloat16": 2, "float": 4, "double": 8}
_ELEMENT_BYTES |= {f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (32, 64)}
_RERUN = "Run all_reduce_perf -b 8 -e 1G -f 2 on three nodes or more, and save all that it prints."
_WRONG = "That test counted wrong elements. Do not train on that cluster."


@dataclass(frozen=True)
class MeasuredNetwork:
    nodes: int
    ranks: int
    seconds: dict[int, float]  # of an all-reduce, by its bytes
    transport: str = "nccl"
    is_emulated: bool = False
    cautions: Sequence[str] = ()
    doubts: Sequence[str] = ()  # cautions that belong in the answer itself

    @property
    def latency(self) -> float | None:
        """Of one hop between nodes, if a message was small enough to show it."""
        hops = tree_hops(self.nodes) if self.transport == "nccl" else ring_hops(self.nodes)
        return self._least_seconds / hops if hops and self._least_seconds else None

    @property
    def bytes_per_second(self) -> float:
        """The bus bandwidth that large messages approach."""
        seconds = self.seconds[size := max(self.seconds)]
        sending = max(seconds - self._least_seconds, seconds / 2)
        return 2 * (1 - 1 / self.ranks) * size / sending

    @property
    def _least_seconds(self) -> float:
        small = [s for size, s in self.seconds.items() if size <= min(_SMALL_BYTES, max(self.seconds) / 64)]
        return min(small, default=0)

    def noting(self, *cautions: str) -> Self:
        return replace(self, cautions=[*self.cautions, *cautions])

    def doubting(self, doubt: str) -> Self:
        return replace(self, doubts=[*self.doubts, doubt])


def of_network_record(text: str, path: Path) -> MeasuredNetwork:
    if '"nccl_version"' in text and '"collectives"' not in text:
        raise BadInput(f"measured={path} is the JSON of nccl-tests. Give the text that it printed.")
    try:
        record = NetworkRecord.from_json(json.loads(text), path)
        seconds = {row.bytes: row.seconds for row in record.collectives if row.collective == "all_reduce"}
        ranks, _ = sum(host.ranks for host in record.hosts), max(seconds)
    except READ_ERRORS as error:
        raise BadInput(
            f"measured={path} is not a whole network.json: {format_error(error)}. Run network again."
        ) from error
    if ranks < 2:
        raise BadInput(
            f"measured={path} had one rank, which exchanged nothing. Run network on several hosts."
        )
    transport = "nccl" if record.transport == "nccl" else "gloo"
    found = MeasuredNetwork(len(record.hosts), ranks, seconds, transport, record.origin == "emulated")
    if record.outliers:
        names = listed(dict.fromkeys(outlier.name for outlier in record.outliers))
        found = found.noting(f"{names} stood out in that test, so a mended cluster may be faster.")
    if record.origin == "local":
        found = found.doubting("That test's hosts were all on one machine, so it measured no real network.")
    return found.doubting(_WRONG) if record.wrong else found


def is_nccl_tests(text: str) -> bool:
    return "busbw" in text or bool(tables_in(text))


class _Unusable(Exception):
    """A table says nothing of training's exchange. The message says why, and follows the table's name."""


class _Test(NamedTuple):
    table: Table
    collective: str
    network: MeasuredNetwork

    @property
    def relevance(self) -> tuple[int, int, bool, bool]:
        """The largest layout comes first, and then what is most like a gradient's exchange."""
        row = self.table.rows[0]
        is_usual = row.type == "float" and row.operation in ("sum", "none")
        return self.network.nodes, self.network.ranks, self.collective == "all_reduce", is_usual

    def __str__(self) -> str:
        return f"{8e-9 * self.network.bytes_per_second:,.4g} Gbit/s from line {self.table.rows[0].line}"


def of_nccl_tests(text: str, named: str, gpus: int) -> MeasuredNetwork:
    """Read the test on the most nodes, of those in the text. `gpus` is for one that lists no hosts."""
    if not (tables := tables_in(text)):
        raise BadInput(f"{named} has no row with a bus bandwidth. {_RERUN}")
    tests, unusable = list[_Test](), dict[str, int]()
    for table in tables:
        try:
            tests.append(_test_of(table, gpus))
        except _Unusable as reason:
            unusable.setdefault(str(reason), table.rows[0].line)
    if not tests:
        raise BadInput(f"{named} {next(iter(unusable))}. {_RERUN}")
    chosen = _most_relevant(tests, named)
    found = chosen.network
    if len(tables) > 1:
        found = found.noting(
            f"Of its {len(tables)} tests, the {chosen.collective} from line {chosen.table.rows[0].line} was "
            "used, as the usable one on the most nodes and ranks.",
            *(f"The test from line {line} {reason}." for reason, line in unusable.items()),
        )
    if re.search(r"Test (?:NCCL |CUDA )?failure", text):
        found = found.doubting("nccl-tests reported a failure. Find its cause before you rely on this.")
    return found.doubting(_WRONG) if _has_wrong_elements(text, tables) else found


def _most_relevant(tests: Sequence[_Test], named: str) -> _Test:
    """Refuse to choose among like tests that disagree, since only the user knows which still holds."""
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


def _has_wrong_elements(text: str, tables: Sequence[Table]) -> bool:
    """Before the column was called #wrong, it held the largest error, as in 2e-07."""
    count = r"[1-9].*" if "#wrong" in text else r"[1-9]\d*"
    checks = (check for table in tables for row in table.rows for check in row.checks)
    in_the_footer = re.search(r"Out of bounds values\s*:\s*[1-9]", text)
    return bool(in_the_footer) or any(re.fullmatch(count, check) for check in checks)


def _test_of(table: Table, gpus: int) -> _Test:
    largest = table.rows[-1]
    if table.program and table.program not in _PASSES:
        raise _Unusable(
            f"is from {table.program}_perf, a collective that data-parallel training does not use"
        )
    if largest.size < _LARGE_BYTES:
        raise _Unusable("has no message of 1 MiB or more, so it shows no bandwidth")
    if not (largest.algbw and largest.busbw):
        raise _Unusable("has no bus bandwidth, as when only one rank ran")
    hosts = _hosts_by_rank(table)
    collective, doubts = _collective_of(table, len(hosts)), []
    if collective == "all_gather" and not table.program:
        doubts.append(
            "That output does not name its program. It was read as all_gather_perf's, not alltoall_perf's."
        )
    passes = _PASSES[collective]
    if hosts and _fits(largest, passes * (1 - 1 / len(hosts))):
        ranks, nodes = len(hosts), len(set(hosts.values()))
    else:
        ranks = _ranks_by_the_figures(largest, collective, max(hosts, default=0) + 1)
        nodes = -(-ranks // gpus)
        doubts.append(
            f"That output does not list all its hosts. Its figures suggest {plural(ranks, 'rank')}, which "
            f"with gpus={gpus} were taken to be on {plural(nodes, 'node')}: correct gpus if they were not."
        )
    seconds = {size: 2 / passes * time for size, time in _seconds_by_size(table).items()}
    return _Test(table, collective, MeasuredNetwork(nodes, max(2, ranks), seconds, doubts=doubts))


def _hosts_by_rank(table: Table) -> dict[int, str]:
    """Return those of the first group, whose figures are the ones printed."""
    first = [rank for rank in table.ranks if not rank.group]
    hosts = {rank.number: rank.host for rank in first}
    if len(hosts) < len(first):
        raise _Unusable(
            "lists one rank on several hosts, so each ran a test of its own and none used the network. "
            "Build nccl-tests with MPI=1"
        )
    if set(hosts.values()) & {rank.host for rank in table.ranks if rank.group}:
        raise _Unusable("ran in several groups, so it shows a part of a host's link. Unset NCCL_TESTS_SPLIT")
    return hosts


def _collective_of(table: Table, listed_ranks: int) -> str:
    """Tell the collective by its columns, since nccl-tests prints its name only since 2025."""
    row = table.rows[-1]
    if row.root >= 0:
        names = "broadcast_perf, gather_perf or scatter_perf" if row.operation == "none" else "reduce_perf"
        raise _Unusable(f"has a root rank, as from {names}, and training's collectives have none")
    if table.program:
        return table.program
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


def _fits(row: Row, factor: float) -> bool:
    """Whether busbw is that many times algbw, as far as their digits can tell."""
    return abs(factor * row.algbw - row.busbw) <= 4 * _ROUNDING + 0.002 * row.busbw


def _ranks_by_the_figures(row: Row, collective: str, least: int) -> int:
    """Solve busbw = algbw * passes * (n - 1) / n for n. The list of ranks shows that there were `least`."""
    own_share = 1 - row.busbw / row.algbw / _PASSES[collective]
    if own_share < _ROUNDING / row.algbw:
        raise _Unusable("does not say how many ranks ran. Paste all of it, with its list of ranks")
    ranks = max(round(1 / own_share), least, 2)
    if not _fits(row, _PASSES[collective] * (1 - 1 / ranks)):
        raise _Unusable(
            f"has a busbw of {row.busbw / row.algbw:.2f} times its algbw, which no {collective} on "
            f"{ranks} ranks has, so it is from another collective"
        )
    return ranks


def _seconds_by_size(table: Table) -> dict[int, float]:
    """Take the printed times where they agree with algbw, and otherwise what algbw implies."""
    largest = table.rows[-1]
    implied, leeway = 1e-9 * largest.size / largest.algbw, 0.02 + 2 * _ROUNDING / largest.algbw
    units = (unit for unit in (1e-6, 1e-3) if abs(unit * largest.time / implied - 1) <= leeway)
    unit = None if table.has_cpu_times else next(units, None)
    found: dict[int, list[float]] = {}
    for row in table.rows:
        if unit and row.time:
            found.setdefault(row.size, []).append(unit * row.time)
        elif row.algbw >= 20 * _ROUNDING or row is largest:
            found.setdefault(row.size, []).append(1e-9 * row.size / row.algbw)
    return {size: median(times) for size, times in found.items()}
