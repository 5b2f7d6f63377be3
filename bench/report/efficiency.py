"""Scaling efficiency against one plain process."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.report.runs import Repeats, Run
from bench.report.statistics import Estimate, ratio, unpaired_ratio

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
    def caveat(self) -> str:
        return self.variant.caveat or (self.baseline.caveat if self.baseline else "no serial run")

    @property
    def value(self) -> Estimate | None:
        if self.caveat or not self.baseline:
            return None
        # For strong scaling T(1) / (n T(n)) is the same ratio, since both steps have the same samples.
        ideal = [self.run.ranks * speed for speed in self.baseline.values("samples_per_second")]
        sweeps = {run.folder.parent for run in (*self.variant.runs, *self.baseline.runs)}
        in_rounds = len(sweeps) == 1 and len(ideal) == len(self.variant.runs)
        return (ratio if in_rounds else unpaired_ratio)(self.variant.values("samples_per_second"), ideal)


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


def _baseline_key(run: Run) -> str:
    """With the kinds of hardware, but not how much of it there was or what launched it."""
    kinds = sorted({*run.record.environment["gpus"], *(run.machine["cpus"] or ())}, key=str)
    return repr([run.key_without(*_LAYOUT), kinds])
