"""The configs of one workload on one layout, and which of them is faster than the present one.

A gain is quoted only between configs that ran side by side in one sweep, and whose speeds have no caveat.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from bench.config.fields import DEFAULTS, with_overrides
from bench.config.schema import BackendConfig
from bench.config.target import idle_keys
from bench.records import SWEEP, Verdict
from bench.report.answer.schema import Gain
from bench.report.ranking import LEAST_LAUNCHES, detectable_ratio
from bench.report.runs import Repeats, Run, varying_keys

LAYOUT = ("nodes", "nproc_per_node", "gpus")
# What the user is free to choose for one workload on one cluster.
CHOICES = ("backend", "servers", "reduction", "loader_workers", "pin_memory", "label")
LEAST_GAIN = 1.02
# Without repeats, a gain must be more than one launch differs from the next, over at least so many steps.
_LEAST_GAIN_OF_ONE_LAUNCH, _LEAST_STEPS = 1.05, 3


@dataclass(frozen=True)
class Rivals:
    """Configs that differ only in `CHOICES`."""

    variants: Sequence[Repeats]

    @cached_property
    def present(self) -> Repeats:
        """Return the config that the user has today: plain DDP, or else the first that is lossless."""
        return min(self.variants, key=lambda variant: (not is_plain_ddp(variant.first), variant.is_lossy))

    @property
    def run(self) -> Run:
        return self.present.first

    def name(self, variant: Repeats) -> str:
        """Return its backend, with whatever tells it from the rivals that have the same."""
        run = variant.first
        namesakes = [rival.first for rival in self.variants if rival.first.backend == run.backend]
        return " ".join([run.backend, *overrides_apart(run, namesakes)])

    def fastest(self, lossy: bool) -> Repeats | None:
        """Return the fastest other config of that kind which may be recommended."""
        usable = (rival for rival in self.variants if rival.is_lossy == lossy and self._may_replace(rival))
        return max(usable, key=lambda rival: rival.speed, default=None)

    def gain(self, rival: Repeats) -> Gain:
        present = self.present
        launches = min(len(rival.runs), len(present.runs))
        return Gain(rival.speed / present.speed, self.name(present), launches, self.is_faster(rival, present))

    def is_faster(self, fast: Repeats, slow: Repeats) -> bool:
        """Judge by the rule that ranks backends. With too few launches, the steps must hardly overlap."""
        times = fast.speed / slow.speed
        if min(len(fast.runs), len(slow.runs)) >= LEAST_LAUNCHES:
            return times >= LEAST_GAIN and detectable_ratio(slow, fast, len(self.variants)) is not None
        above, below = _speeds_of_steps(fast), _speeds_of_steps(slow)
        if times < _LEAST_GAIN_OF_ONE_LAUNCH or min(len(above), len(below)) < _LEAST_STEPS:
            return False
        return bool(above.quantile(0.2) > below.quantile(0.8))

    def _may_replace(self, rival: Repeats) -> bool:
        if why_unfit(rival) or self.present.caveat:
            return False
        if (
            self.run.ranks == 1 and rival.first.backend != self.run.backend
        ):  # neither has anything to exchange
            return False
        sweeps = {run.folder.parent for run in (*rival.runs, *self.present.runs)}  # a report may hold several
        return (
            len(sweeps) == 1 and (sweeps.pop() / SWEEP).exists() and not same_choices(rival.first, self.run)
        )


def why_unfit(variant: Repeats) -> str:
    """Return why a config may not be recommended, whatever its speed, or "" if it may."""
    if variant.caveat == Verdict.DIFFERENT:
        return "its verdict is different"
    return variant.caveat or ("" if all(run.record.agrees for run in variant.runs) else "it is unchecked")


def overrides_apart(run: Run, others: Sequence[Run]) -> list[str]:
    """Return those of a run's overrides that not all the others have."""
    return [word for word in run.overrides if not all(word in other.overrides for other in others)]


def is_plain_ddp(run: Run) -> bool:
    # A cluster's launcher sets `colocate` under any backend, and a sweep gives ddp the other backends' keys.
    usual = {key: DEFAULTS[key] for key in ("backend.colocate", "backend.archive", *idle_keys("ddp"))}
    return with_overrides(run.config, usual).backend == BackendConfig(name="ddp")


def same_choices(a: Run, b: Run) -> bool:
    keys = varying_keys([a.fields, b.fields], "label")
    return not any(key.partition(".")[0] in CHOICES for key in keys)


def _speeds_of_steps(variant: Repeats) -> "pd.Series[float]":
    timed = (run.timed_steps() for run in variant.runs)
    speeds = [steps["samples"] / steps["seconds"] for steps in timed if steps is not None]
    return pd.concat(speeds) if speeds else pd.Series(dtype=float)
