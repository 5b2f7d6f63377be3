"""How well a config scales: its efficiency against one plain process, and the bandwidth of its exchange.

Both are set beside the limit that the links allow the backend's algorithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from bench.config.schema import SHARDED, Config
from bench.parallel import limits
from bench.records import BadSteps, Verdict, read_steps
from bench.report.runs import Repeats, Run, group_by
from bench.report.statistics import Estimate, estimate, ratio, unpaired_ratio

ALONG_A_LINE = ("nodes", "nproc_per_node", "link", "paced_speed")  # the keys that vary along a plot's line
# A run may differ from its baseline in these.
_LAYOUT = (
    *("backend", "nodes", "nproc_per_node", "servers", "link", "link_delay", "label"),
    *("link_changes", "pace_changes", "launcher", "transport", "device", "gpus", "cpus", "cores"),
)
# After a pause a link lets a burst through at once, which flatters an exchange of only a few bursts.
_LEAST_BURSTS = 20


def baseline_backend(config: Config) -> str:
    """Return the backend that adds nothing to one process. Under `ddp`, a script runs as it is written."""
    return "ddp" if config.script else "serial"


def is_baseline(config: Config) -> bool:
    """Return whether this is the one plain process against which efficiency is measured."""
    backend = config.backend
    is_plain = backend.name == baseline_backend(config) and backend.compression == "none"
    return is_plain and config.world_size == 1 and not config.pace_changes


def only_exchanges(config: Config) -> bool:
    """Return whether a run computes nothing, so that it has a bandwidth and no efficiency."""
    return config.model.name == "payload" and not config.paced


@dataclass(frozen=True)
class Efficiency:
    """A config's speed over that of as many lone processes."""

    variant: Repeats
    baseline: Repeats | None

    @property
    def run(self) -> Run:
        return self.variant.first

    @property
    def kind(self) -> str:
        """Return "strong" if a step keeps its samples as ranks are added, as a script may see to itself."""
        if self.run["script"] and self.baseline and self.run.ranks > 1:
            is_fixed = self.run.samples_per_step == self.baseline.first.samples_per_step
        else:
            is_fixed = bool(self.run["global_batch"])
        return "strong" if is_fixed else "weak"

    @property
    def layout(self) -> str:
        return layout_of(self.run)

    @property
    def has_host_for_each_node(self) -> bool:
        return bool(self.run["servers"]) and self.run.further_hosts == self.run.nodes

    @property
    def backend(self) -> str:
        return self.run.backend + (" + a server host a node" if self.has_host_for_each_node else "")

    @property
    def line(self) -> str:
        """Return a key that the points of one work share if they differ only in their layout."""
        servers = ["servers"] if self.has_host_for_each_node else []
        return self.backend + self.run.key_without(*ALONG_A_LINE, "backend.settings", *servers)

    @property
    def caveat(self) -> str:
        return self.variant.caveat or (self.baseline.caveat if self.baseline else "no one-process run")

    @property
    def value(self) -> Estimate | None:
        """Return the efficiency, or None if there is a caveat."""
        if self.caveat or not self.baseline:
            return None
        # For strong scaling T(1) / (n T(n)) is the same ratio, since both steps have the same samples.
        ideal = [self.run.ranks * speed for speed in self.baseline.speeds]
        sweeps = {run.folder.parent for run in (*self.variant.runs, *self.baseline.runs)}
        in_rounds = len(sweeps) == 1 and len(ideal) == len(self.variant.runs)
        return (ratio if in_rounds else unpaired_ratio)(self.variant.speeds, ideal)

    @property
    def limit(self) -> float | None:
        """Return what its algorithm would reach on these links, if all of the exchange were hidden."""
        needed = self.run.record.memory_needed
        if (
            not (self.value and self.baseline and needed)
            or self.run["backend"] in SHARDED
            or self.run.own_strategy
        ):
            return None
        wire = _wire_seconds(self.run, needed.gradients) / limits.PAYLOAD_SHARE
        samples = self.baseline.median("step_seconds") * self.baseline.median("samples_per_second")
        compute = samples / self.baseline.speed / (self.run.ranks if self.kind == "strong" else 1)
        return min(1, compute / wire) if wire else None


def efficiencies(variants: Sequence[Repeats]) -> list[Efficiency]:
    """Pair every config with its baseline. Of several, it gets the one that was launched most like it."""
    baselines: dict[str, list[Repeats]] = {}
    parallel = []
    for variant in variants:
        if is_baseline(variant.first.config):
            baselines.setdefault(_baseline_key(variant.first), []).append(variant)
        else:
            parallel.append(variant)

    def baseline(run: Run) -> Repeats | None:
        return max(
            baselines.get(_baseline_key(run), []),
            key=lambda serial: (not serial.caveat, serial.first.machine == run.machine, len(serial.runs)),
            default=None,
        )

    return [Efficiency(variant, baseline(variant.first) if baselines else None) for variant in parallel]


def sweep_efficiencies(variants: Sequence[Repeats]) -> list[Efficiency]:
    """Return the efficiencies that have a value, or none at all if no config on several ranks has one."""
    points = [
        point for point in efficiencies(variants) if not point.caveat and point.run["backend"] != "serial"
    ]
    return points if any(point.run.ranks > 1 for point in points) else []


def by_work(points: Sequence[Efficiency]) -> list[list[Efficiency]]:
    """Group the points with one baseline on the same links.

    Layouts whose pace and links were slowed down alike join them, unless two points would then coincide.
    """

    def same_links(point: Efficiency) -> str:
        return repr([id(point.baseline), point.run["link"], point.run["link_delay"]])

    def same_proportion(point: Efficiency) -> str:
        bits = point.run.bits_a_sample
        return f"{_baseline_key(point.run, 'paced_speed')}, {bits}" if bits else same_links(point)

    works = []
    for alike in group_by(points, same_proportion):
        is_one_grid = len({(point.line, point.layout) for point in alike}) == len(alike)
        works += [alike] if is_one_grid else group_by(alike, same_links)
    return works


def layout_of(run: Run) -> str:
    """Return the nodes times the ranks on each, or a sum such as "4+3" if they differ."""
    sizes = run.config.ranks_per_node
    if len(set(sizes)) > 1:
        return "+".join(map(str, sizes))
    return f"{len(sizes)}\N{MULTIPLICATION SIGN}{sizes[0]}"


def layouts(points: Sequence[Efficiency]) -> list[str]:
    """Return the points' layouts by size, with nodes of one rank first."""
    ordered = sorted(points, key=lambda p: (p.run.ranks > p.run.nodes, p.run.ranks, p.layout))
    return list(dict.fromkeys(point.layout for point in ordered))


def _baseline_key(run: Run, *without: str) -> str:
    """Return a key with the work and the kinds of hardware, but not its amount or what launched it."""
    kinds = sorted({*run.record.environment["gpus"], *(run.machine["cpus"] or ())}, key=str)
    is_exact = run["reduction"] == "exact"  # In one process, the order of a sum over ranks costs nothing.
    return repr([run.key_without(*_LAYOUT, "reduction", *without), is_exact, kinds])


@dataclass(frozen=True)
class Bandwidth:
    """The exchange of a `payload` config alone, with bandwidths in MB/s as nccl-tests defines them."""

    variant: Repeats
    latency_ms: Estimate
    algbw: float
    busbw: float
    share_of_limit: float | None

    @classmethod
    def of(cls, variant: Repeats) -> Self | None:
        """Return None unless the config only exchanges, in every step, and all its launches were sound."""
        run = variant.first
        if not only_exchanges(run.config) or run.ranks == 1 or run["backend"] == "serial" or run.may_drift:
            return None
        went_wrong = variant.failures or any(launch.record.went_wrong for launch in variant.runs)
        if went_wrong or variant.is_disturbed or not variant.timed:
            return None
        size = 1e6 * run["model.mb"]
        latency = estimate([1000 * _exchange_seconds(launch) for launch in variant.timed])
        algbw = size / latency.median / 1000
        limit = _wire_seconds(run, size)
        share = 1000 * limit / latency.median if limit and not variant.fell_short else None
        return cls(variant, latency, algbw, algbw * 2 * (run.ranks - 1) / run.ranks, share)

    @property
    def run(self) -> Run:
        return self.variant.first

    @property
    def cells(self) -> dict[str, object]:
        rates = {"algbw MB/s": self.algbw, "busbw MB/s": self.busbw}
        return {"latency ms": self.latency_ms, **rates, "of the limit": self.share_of_limit}


def _exchange_seconds(run: Run) -> float:
    """Return the step less the quickest rank's compute, so that a head start cannot flatter the exchange."""
    steps = read_steps(run.folder)
    compute = float(steps["least_compute"][steps["timed"] == 1].mean())
    if not run.speed:
        raise BadSteps(run.folder, "it has no timed step")
    return run.config.samples_per_step / run.speed - compute


def _wire_seconds(run: Run, size: float) -> float:
    """Return the least time in which the busiest link can carry a gradient of this size.

    That is 0 where no limit is known: on loopback or uneven links, and for small or compressed gradients.
    """
    rate, facts = run.link_rate, run.record.environment
    if not rate or run["link_changes"] or run.record.verdict == Verdict.APPROXIMATE:
        return 0
    layout, servers = facts["ranks_per_node"], facts["server_hosts"]
    if servers:
        senders = layout if facts["sends_for_each_rank"] else [1] * len(layout)
        load = limits.parameter_server(senders, servers, limits.best_shares(len(layout), servers))
    else:
        load = limits.ring([1] * len(layout) if facts.get("sums_within_nodes") else layout)
    widened = 2 if (run["reduction"], run["dtype"]) == ("exact", "float32") else 1
    sent = load * size * widened
    return 8 * sent / rate if sent >= _LEAST_BURSTS * limits.burst_bytes(rate) else 0
