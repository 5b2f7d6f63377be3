"""Scaling efficiency against one plain process."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.report.runs import Launches, Run, grouped
from bench.report.statistics import Estimate, ratio, unpaired_ratio

_LAYOUT = (
    *("backend", "nodes", "nproc_per_node", "servers", "link", "link_delay", "label"),
    *("launcher", "transport", "device", "gpus", "cpus", "cores"),
)


@dataclass(frozen=True)
class Efficiency:
    variant: Launches
    baseline: Launches | None

    @property
    def kind(self) -> str:
        return "strong" if self.variant.first["global_batch"] else "weak"

    @property
    def obstacle(self) -> str:
        return self.variant.obstacle or (self.baseline.obstacle if self.baseline else "no serial run")

    @property
    def value(self) -> Estimate | None:
        if self.obstacle or not self.baseline:
            return None
        # For strong scaling T(1) / (n T(n)) is the same ratio, since both steps have the same samples.
        ideal = [
            self.variant.first.record.world_size * own for own in self.baseline.figures("samples_per_second")
        ]
        sweeps = {run.folder.parent for run in (*self.variant.runs, *self.baseline.runs)}
        in_rounds = len(sweeps) == 1 and len(ideal) == len(self.variant.runs)
        return (ratio if in_rounds else unpaired_ratio)(self.variant.figures("samples_per_second"), ideal)


def efficiencies(variants: Sequence[Launches]) -> list[Efficiency]:
    def is_alone(variant: Launches) -> bool:
        return variant.first["backend"] == "serial" and variant.first.record.world_size == 1

    def baseline(run: Run) -> Launches | None:
        """Of several, the one that was launched most like it."""
        return max(
            baselines.get(_one_ranks_work(run), []),
            key=lambda own: (not own.obstacle, own.first.machine == run.machine, len(own.runs)),
            default=None,
        )

    alone = grouped(filter(is_alone, variants), lambda variant: _one_ranks_work(variant.first))
    baselines = {_one_ranks_work(own[0].first): own for own in alone}
    return [
        Efficiency(own, baseline(own.first) if baselines else None) for own in variants if not is_alone(own)
    ]


def _one_ranks_work(run: Run) -> str:
    """With the kinds of hardware, but not how much of it there was or what launched it."""
    kinds = sorted({*run.record.environment["gpus"], *(run.machine["cpus"] or ())}, key=str)
    return repr([run.work_but(*_LAYOUT), kinds])
