"""Scaling efficiency against one plain process."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.config.schema import SHARDED
from bench.parallel.limits import PAYLOAD_SHARE
from bench.report.bandwidth import limit_seconds
from bench.report.runs import Repeats, Run, group_by
from bench.report.statistics import Estimate, ratio, unpaired_ratio

ALONG_A_LINE = ("nodes", "nproc_per_node", "link", "paced_speed")
_LAYOUT = (
    *("backend", "nodes", "nproc_per_node", "servers", "link", "link_delay", "label"),
    *("launcher", "transport", "device", "gpus", "cpus", "cores"),
)


@dataclass(frozen=True)
class Efficiency:
    variant: Repeats
    baseline: Repeats | None

    @property
    def run(self) -> Run:
        return self.variant.first

    @property
    def kind(self) -> str:
        return "strong" if self.run["global_batch"] else "weak"

    @property
    def layout(self) -> str:
        sizes = self.run.config.ranks_per_node
        return (
            f"{len(sizes)}\N{MULTIPLICATION SIGN}{sizes[0]}"
            if len(set(sizes)) == 1
            else "+".join(map(str, sizes))
        )

    @property
    def has_host_for_each_node(self) -> bool:
        return bool(self.run["servers"]) and self.run.further_hosts == len(self.run.config.ranks_per_node)

    @property
    def backend(self) -> str:
        return self.run.backend + (" + a server host a node" if self.has_host_for_each_node else "")

    @property
    def line(self) -> str:
        """Equal for points of one work that differ only in their layout."""
        servers = ["servers"] * self.has_host_for_each_node
        return self.backend + self.run.key_without(*ALONG_A_LINE, "backend.settings", *servers)

    @property
    def limit(self) -> float | None:
        """What its algorithm would reach on these links, if all of the exchange overlapped the compute."""
        record = self.run.record
        if not (self.value and self.baseline and record.memory_needed) or self.run["backend"] in SHARDED:
            return None
        wire = limit_seconds(self.run, record.memory_needed.gradients) / PAYLOAD_SHARE
        samples = self.baseline.median("step_seconds") * self.baseline.median("samples_per_second")
        compute = samples / self.baseline.speed / (self.run.ranks if self.kind == "strong" else 1)
        return min(1, compute / wire) if wire else None

    @property
    def caveat(self) -> str:
        return self.variant.caveat or (self.baseline.caveat if self.baseline else "no serial run")

    @property
    def value(self) -> Estimate | None:
        if self.caveat or not self.baseline:
            return None
        # For strong scaling T(1) / (n T(n)) is the same ratio, since both steps have the same samples.
        ideal = [self.run.ranks * speed for speed in self.baseline.speeds]
        sweeps = {run.folder.parent for run in (*self.variant.runs, *self.baseline.runs)}
        in_rounds = len(sweeps) == 1 and len(ideal) == len(self.variant.runs)
        return (ratio if in_rounds else unpaired_ratio)(self.variant.speeds, ideal)


def efficiencies(variants: Sequence[Repeats]) -> list[Efficiency]:
    baselines: dict[str, list[Repeats]] = {}
    parallel = []
    for variant in variants:
        if variant.first["backend"] == "serial" and variant.first.ranks == 1:
            baselines.setdefault(_baseline_key(variant.first), []).append(variant)
        else:
            parallel.append(variant)

    def baseline(run: Run) -> Repeats | None:
        """Of several, the one that was launched most like it."""
        return max(
            baselines.get(_baseline_key(run), []),
            key=lambda serial: (not serial.caveat, serial.first.machine == run.machine, len(serial.runs)),
            default=None,
        )

    return [Efficiency(variant, baseline(variant.first) if baselines else None) for variant in parallel]


def by_work(points: Sequence[Efficiency]) -> list[list[Efficiency]]:
    """Those with one baseline, on the same links. Other layouts join them if only slowed down."""
    works = []
    for alike in group_by(points, _but_for_the_clock):
        is_one_grid = len({(point.line, point.layout) for point in alike}) == len(alike)
        works += [alike] if is_one_grid else group_by(alike, _baseline_and_links)
    return works


def _baseline_and_links(point: Efficiency) -> str:
    return repr([id(point.baseline), point.run["link"], point.run["link_delay"]])


def _but_for_the_clock(point: Efficiency) -> str:
    if bits := point.run.bits_a_sample:
        return f"{_baseline_key(point.run, 'paced_speed')}, {bits} bits a sample"
    return _baseline_and_links(point)


def layouts(points: Sequence[Efficiency]) -> list[str]:
    """Nodes of one rank come first."""
    ordered = sorted(points, key=lambda p: (max(p.run.config.ranks_per_node) > 1, p.run.ranks, p.layout))
    return list(dict.fromkeys(point.layout for point in ordered))


def _baseline_key(run: Run, *without: str) -> str:
    """With the kinds of hardware, but not how much of it there was or what launched it."""
    kinds = sorted({*run.record.environment["gpus"], *(run.machine["cpus"] or ())}, key=str)
    return repr([run.key_without(*_LAYOUT, *without), kinds])
