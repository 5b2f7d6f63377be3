"""A network as a collective has measured it: from `network`'s record, or from the output of nccl-tests."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from bench.errors import BadInput, format_error, listed, plural
from bench.predict.link import ring_hops, tree_hops
from bench.records import READ_ERRORS
from bench.records.network import NetworkRecord

# Below this a message's time is mostly latency, and above the second mostly bandwidth.
_SMALL_BYTES, _LARGE_BYTES = 2**16, 2**20
_ROUNDING = 0.005  # of a bandwidth, as it is printed

# What mpirun puts before a line, and what NCCL logs into the middle of one.
_NOISE = re.compile(r"\[\d+,\d+\] ?<std\w+>:|[a-z][\w.-]{0,99}:\d+:\d+ \[\d+\] NCCL INFO.*\n", re.IGNORECASE)
_NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)"
_TYPE = r"(?:u?int\d*|char|half|float|double|bfloat16|f8e\w+)"
# Size, count and type; the operation and the root, if it has them; then time, algbw and busbw.
_ROW = re.compile(
    rf"(?<![\w.])(\d+) +\d+ +{_TYPE}(?: +[a-z]+)?(?: +(?:-1|0))? +{_NUMBER} +{_NUMBER} +{_NUMBER}"
)
_RANK = re.compile(r"Rank +(\d+)(?: +Group +(\d+))?(?: +Pid +\d+)? +on +(\S+) +device")
_AROUND_A_RING = ("all_reduce", "all_gather", "reduce_scatter")
_OTHERS = ("alltoallv?", "broadcast", "gather", "hypercube", "reduce", "scatter", "sendrecv")
_PROGRAM = re.compile(rf"\b({'|'.join((*_AROUND_A_RING, *_OTHERS))})_perf")
# The count of wrong elements follows the busbw, out of place and in place.
_WRONG = re.compile(rf"{_ROW.pattern} +(?:[1-9]\d* |0(?: +[\d.]+){{3}} +[1-9])")
_RERUN = "Run all_reduce_perf -b 8 -e 1G -f 2 on three nodes or more, and save all that it prints."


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
    try:
        record = NetworkRecord.from_json(json.loads(text), path)
        seconds = {row.bytes: row.seconds for row in record.collectives if row.collective == "all_reduce"}
        ranks, _ = sum(host.ranks for host in record.hosts), max(seconds)
    except READ_ERRORS as error:
        raise BadInput(
            f"measured={path} is not a whole network.json: {format_error(error)}. Run network again."
        ) from error
    transport = "nccl" if record.transport == "nccl" else "gloo"
    found = MeasuredNetwork(len(record.hosts), ranks, seconds, transport, record.origin == "emulated")
    if record.outliers:
        names = listed(dict.fromkeys(outlier.name for outlier in record.outliers))
        found = found.noting(f"{names} stood out in that test, so a mended cluster may be faster.")
    if record.origin == "local":
        found = found.doubting("That test's hosts were all on one machine, so it measured no real network.")
    return found


def is_nccl_tests(text: str) -> bool:
    return "busbw" in text or bool(_ROW.search(_plain(text)))


def of_nccl_tests(text: str, named: str, gpus: int) -> MeasuredNetwork:
    """Of several tests in one file, the one on the most nodes. `gpus` is for one that lists no hosts."""
    text = _plain(text)
    programs = set(_PROGRAM.findall(text))
    if programs and programs.isdisjoint(_AROUND_A_RING):
        raise BadInput(f"{named} is from {min(programs)}_perf, which training does not use. {_RERUN}")
    tests = [test for part in _tests_in(text) if (test := _one_test(part, named, gpus))]
    if not tests:
        raise BadInput(f"{named} has no row with a bus bandwidth, as when only one rank ran. {_RERUN}")
    found = max(tests, key=lambda test: (test.nodes, test.ranks, max(test.seconds)))
    if max(found.seconds) < _LARGE_BYTES:
        raise BadInput(f"{named} has no message of 1 MiB or more, so it shows no bandwidth. {_RERUN}")
    if len(tests) > 1:
        found = found.noting(f"Of its {len(tests)} tests, the one on the most nodes and ranks was used.")
    if re.search(r"Out of bounds values *: *[1-9]", text) or ("#wrong" in text and _WRONG.search(text)):
        found = found.doubting("nccl-tests counted wrong elements. Do not train on that cluster.")
    return found


def _plain(text: str) -> str:
    return _NOISE.sub("", re.sub(r"[^\S\n]", " ", text))


def _tests_in(text: str) -> Iterator[str]:
    """A test ends where its rows are followed by a program's name or settings."""
    lines, has_rows, is_usable = list[str](), False, True
    for line in [*text.splitlines(), "nThread"]:
        if has_rows and re.search(rf"nThread|Using devices|{_PROGRAM.pattern}", line):
            if is_usable:
                yield "\n".join(lines)
            lines, has_rows, is_usable = [], False, True
        if program := _PROGRAM.search(line):
            is_usable = program[1] in _AROUND_A_RING or "concluded" in line
        lines.append(line)
        has_rows = has_rows or bool(_ROW.search(line))


def _one_test(text: str, named: str, gpus: int) -> MeasuredNetwork | None:
    rows = sorted((int(size), *map(float, figures)) for size, *figures in _ROW.findall(text) if int(size))
    rows = [row for row in rows if row[1]]
    if not rows or not all(rows[-1]):
        return None
    size, time, algbw, busbw = rows[-1]
    unit = 1e-6 if size / time / algbw < 3e4 else 1e-3  # before 2019 the times were in ms
    hosts = {(int(rank), host) for rank, group, host in _RANK.findall(text) if int(group or 0) == 0}
    listed_ranks = len({rank for rank, _ in hosts})
    if listed_ranks < len(hosts):
        raise BadInput(
            f"{named} lists one rank on several hosts, so each ran a test of its own and none used the "
            "network. Build nccl-tests with MPI=1, and run it again."
        )
    # busbw is algbw times 2(n-1)/n for an all-reduce, and half of that for the others.
    passes = 2 if busbw >= algbw else 1
    doubts = []
    if hosts and abs(passes * (1 - 1 / listed_ranks) * algbw - busbw) <= 0.02 + 0.002 * busbw:
        ranks, nodes = listed_ranks, len({host for _, host in hosts})
    else:
        if (own_share := 1 - busbw / algbw / passes) < _ROUNDING / algbw:
            raise BadInput(
                f"{named} does not say how many ranks ran. Paste all of it, with its list of ranks."
            )
        ranks = round(1 / own_share)
        nodes = -(-ranks // gpus)
        doubts.append(
            f"That output does not list all its hosts. Its figures suggest {plural(ranks, 'rank')}, which "
            f"with gpus={gpus} were taken to be on {plural(nodes, 'node')}: correct gpus if they were not."
        )
    seconds = {int(size): time * unit * 2 / passes for size, time, *_ in rows}
    return MeasuredNetwork(nodes, max(2, ranks), seconds, doubts=doubts)
