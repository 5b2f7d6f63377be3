"""What a run's timed steps say: how a step splits, who held it up, and whether the speed shifted on the way.

A cause is named only where the measurements single it out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bench.records import PHASES, Shift, Straggler

LEAST_SHIFT = 1.3
LEAST_STEPS_EACH_SIDE = 5
# Of a shift, which one part of the step must account for.
_LEAST_SHARE_OF_SHIFT = 0.75
# A straggler is the slowest in this share of the steps, by this ratio, and by this share of a step.
_LEAST_SHARE_OF_STEPS, _LEAST_RATIO, _LEAST_SHARE_OF_STEP = 0.9, 1.25, 0.1
# Ranks on one machine have the same hardware, and its cores differ by up to this from moment to moment.
_LEAST_RATIO_ON_ONE_MACHINE = 1.75


@dataclass(frozen=True)
class Hosts:
    by_rank: Sequence[str]
    have_network: bool  # real or emulated, and not loopback
    share_a_machine: bool


def percentiles(timed: pd.DataFrame) -> dict[str, dict[str, float]]:
    columns = {"step": "seconds"} | {phase: phase for phase in PHASES}
    return {
        name: {f"p{share}": float(timed[column].quantile(share / 100)) for share in (50, 90, 99)}
        for name, column in columns.items()
    }


def find_straggler(timed: pd.DataFrame, hosts: Hosts) -> Straggler | None:
    """A rank that nearly always computed far longer than the quickest with as many micro-batches."""
    if len(timed) < LEAST_STEPS_EACH_SIDE:
        return None
    rank, least = int(timed["slowest_rank"].mode()[0]), timed["least_compute"]
    compute, least_ratio = _compute(timed), _LEAST_RATIO
    if hosts.share_a_machine:  # time in the queue for a core says nothing of the rank
        compute = compute - timed.get("cpu_wait", timed["seconds"])
        least_ratio = _LEAST_RATIO_ON_ONE_MACHINE
    is_behind = (
        (timed["slowest_rank"] == rank)
        & (compute >= least_ratio * least)
        & (compute - least >= _LEAST_SHARE_OF_STEP * timed["seconds"])
    )
    if is_behind.mean() < _LEAST_SHARE_OF_STEPS:
        return None
    return Straggler(rank, hosts.by_rank[rank], float((_compute(timed) / least).median()))


def find_shift(timed: pd.DataFrame, hosts: Hosts) -> Shift | None:
    """The step that best parts the run in two, if the parts' times are far apart and hardly overlap."""
    count, margin = len(timed), LEAST_STEPS_EACH_SIDE
    if count < 2 * margin:
        return None
    # A running median, so that a single slow step cannot pull the split towards itself.
    smooth = np.log(timed["seconds"].rolling(3, center=True).median().fillna(timed["seconds"]).to_numpy())
    sizes = np.arange(margin, count - margin + 1)
    contrast = np.cumsum(smooth - smooth.mean())[sizes - 1] ** 2 / (sizes * (count - sizes))
    split = int(sizes[contrast.argmax()])
    before, after = timed.iloc[:split], timed.iloc[split:]
    fast, slow = sorted((before, after), key=lambda part: part["seconds"].median())
    is_far = slow["seconds"].median() >= LEAST_SHIFT * fast["seconds"].median()
    if not is_far or slow["seconds"].quantile(0.2) <= fast["seconds"].quantile(0.8):
        return None
    seconds = float(before["seconds"].median()), float(after["seconds"].median())
    cause, straggler = _cause(fast, slow, hosts)
    step = int(after["step"].iloc[0])
    if straggler:
        return Shift(step, cause, straggler.rank, *seconds, straggler.host, straggler.ratio)
    return Shift(step, cause, None, *seconds)


def _cause(fast: pd.DataFrame, slow: pd.DataFrame, hosts: Hosts) -> tuple[str, Straggler | None]:
    def growth(of_slow: pd.Series, of_fast: pd.Series) -> float:
        return float(of_slow.median() - of_fast.median())

    enough = _LEAST_SHARE_OF_SHIFT * growth(slow["seconds"], fast["seconds"])
    compute = growth(slow["least_compute"], fast["least_compute"])
    if compute >= enough:
        return "compute", None
    if growth(_compute(slow), _compute(fast)) - compute >= enough and (found := find_straggler(slow, hosts)):
        return "rank", found
    exchange = growth(slow["exchange"], fast["exchange"])
    if hosts.share_a_machine and "cpu_wait" in slow:  # emulated links also slow down when the cores are full
        exchange -= max(0.0, growth(slow["cpu_wait"], fast["cpu_wait"]))
    return "network" if hosts.have_network and exchange >= enough else "unknown", None


def _compute(steps: pd.DataFrame) -> pd.Series:
    """Of the slowest rank."""
    return steps[[phase for phase in PHASES if phase != "exchange"]].sum(axis=1)
