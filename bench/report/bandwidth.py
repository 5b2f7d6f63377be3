"""The exchange alone, with bandwidths as nccl-tests defines them."""

from dataclasses import dataclass
from typing import Self

from bench.parallel import limits
from bench.records import BadSteps, read_steps
from bench.report.runs import Repeats, Run
from bench.report.statistics import Estimate, estimate

# After a pause a link lets a burst through at once, which flatters an exchange of only a few bursts.
_LEAST_BURSTS = 20
FORMATS = {"MB": "g", "latency ms": ",.1f", "algbw MB/s": ".2f", "busbw MB/s": ".2f", "of the limit": ".0%"}


@dataclass(frozen=True)
class Bandwidth:
    variant: Repeats
    latency_ms: Estimate
    algbw: float  # in MB/s
    busbw: float
    share_of_limit: float | None

    @classmethod
    def of(cls, variant: Repeats) -> Self | None:
        run, ranks = variant.first, variant.first.ranks
        if run["model"] != "payload" or run["paced"] or ranks == 1 or run["backend"] == "serial":
            return None
        if variant.is_disturbed:
            return None
        if not variant.timed or variant.failures or any(r.record.went_wrong for r in variant.runs):
            return None
        size, latency = 1e6 * run["model.mb"], estimate([1000 * _exchange_seconds(r) for r in variant.timed])
        algbw, limit = size / latency.median / 1000, limit_seconds(run, size)
        share = 1000 * limit / latency.median if limit and not variant.fell_short else None
        return cls(variant, latency, algbw, algbw * 2 * (ranks - 1) / ranks, share)

    @property
    def run(self) -> Run:
        return self.variant.first

    @property
    def cells(self) -> dict[str, object]:
        rates = {"algbw MB/s": self.algbw, "busbw MB/s": self.busbw}
        return {"latency ms": self.latency_ms, **rates, "of the limit": self.share_of_limit}


def _exchange_seconds(run: Run) -> float:
    """All of a step that was not compute even on the quickest rank, so a head start cannot flatter it."""
    steps = read_steps(run.folder)
    compute = float(steps["least_compute"][steps["timed"] == 1].mean())
    if not run.speed:
        raise BadSteps(run.folder, "it has no timed step")
    return run.config.samples_per_step / run.speed - compute


def limit_seconds(run: Run, size: float) -> float:
    """Zero for none: on loopback or uneven links, and for small or compressed gradients."""
    links, layout = run.record.links, run.record.environment["ranks_per_node"]
    rates = {link.bits_per_second for link in links}
    if len(rates) != 1 or run["link_changes"] or run.record.verdict == "approximate":
        return 0
    if not (servers := run.record.environment["server_hosts"]):
        load = limits.ring([1] * len(layout) if run.record.environment.get("sums_within_nodes") else layout)
    else:
        senders = layout if run.record.environment["sends_for_each_rank"] else [1] * len(layout)
        load = limits.parameter_server(senders, servers, limits.best_shares(len(layout), servers))
    widened = 2 if (run["reduction"], run["dtype"]) == ("exact", "float32") else 1
    rate, sent = rates.pop(), load * size * widened
    return 8 * sent / rate if sent >= _LEAST_BURSTS * limits.burst_bytes(rate) else 0
