"""A run's speed, as samples over time, and whether other programs disturbed it.

Both come from steps.csv, so that a record from before these rules is judged by them too.
"""

import numpy as np
import pandas as pd

from bench.records import Record

# From this share of the steps' time on, waiting for other programs spoils a speed.
LEAST_DISTURBANCE = 0.1
_LEAST_CORES_OF_OTHERS = 0.25
# Where the other programs were not measured, the wait must be more than a run's own threads cause. In the
# published runs with a core for each rank, that was at most 29% of a step, or 63% beside BytePS's servers.
_MOST_OWN_WAIT, _MOST_OWN_WAIT_WITH_HELPERS = 1 / 3, 2 / 3
# A step is heavy if its exchange and update take longer than usual by this share of a usual step.
_HEAVY = 0.5
_LEAST_SHARE_OF_PERIODS = 0.75


def timed_steps(steps: pd.DataFrame, first_step: int, is_adaptive: bool) -> pd.DataFrame:
    """Only since the last resume: earlier steps may have had another machine or backend."""
    timed: pd.DataFrame = steps[(steps["timed"] == 1) & (steps["step"] >= first_step)]
    if is_adaptive and len(timed):  # steps of other sizes would only blur the figures
        timed = timed[timed["samples"] == timed["samples"].iloc[-1]]
    return timed


def has_own_backend(record: Record) -> bool:
    backend = record.config["backend"]
    return bool(backend.get("factory") or backend.get("hook"))


def samples_over_time(record: Record, steps: pd.DataFrame, timed: pd.DataFrame) -> float:
    """Return the speed that the run would keep up, from `timed`, which is a part of `steps`.

    A built-in backend does the same in every step, so the timed ones are a fair sample. The user's own may
    exchange only now and then, perhaps always in a step that is not timed, such as an epoch's last.
    """
    seconds = float(timed["seconds"].mean())
    if has_own_backend(record) and {"exchange", "optimizer"} <= set(steps.columns):
        warm = steps[steps["step"] >= timed["step"].iloc[0]]
        seconds = _mean_with_heavy_steps(warm, timed)
    return float(timed["samples"].mean()) / seconds


def disturbance(record: Record, timed: pd.DataFrame, cores_of_others: float | None) -> float:
    """Return the share of the timed steps that went in waiting for cores which other programs had."""
    if "cpu_wait" not in timed:
        return 0.0
    # Where the kernel does not tell the wait, the column repeats the step's seconds.
    waits = timed["cpu_wait"].where(timed["cpu_wait"] != timed["seconds"], 0)
    share = float(np.minimum(waits, timed["seconds"]).sum() / timed["seconds"].sum())
    if cores_of_others is not None:
        return min(share, cores_of_others) if cores_of_others >= _LEAST_CORES_OF_OTHERS else 0.0
    has_helpers = record.environment["server_hosts"] or record.config.get("loader_workers")
    most = _MOST_OWN_WAIT_WITH_HELPERS if has_helpers else _MOST_OWN_WAIT
    return share if share > most and not record.environment["crowded"] else 0.0


def _mean_with_heavy_steps(warm: pd.DataFrame, timed: pd.DataFrame) -> float:
    """Return a step's mean seconds, with the heavy steps at their true frequency, whether timed or not.

    The clock stops for checks, so a replayed step's seconds are as good as a timed one's but for some noise.
    """
    late = warm["exchange"] + warm["optimizer"]
    is_heavy = late > late.quantile(0.25) + _HEAVY * warm["seconds"].quantile(0.25)
    heavy = warm["step"][is_heavy]
    if len(heavy) > 1:
        period = int(heavy.diff().mode()[0])
        is_due = warm["step"] % period == (heavy % period).mode()[0]
        others = timed["seconds"].drop(warm.index[is_due], errors="ignore")
        if len(others) and is_heavy[is_due].mean() >= _LEAST_SHARE_OF_PERIODS:
            # By the period and not by their count, since a run seldom holds a whole number of periods.
            return float(warm["seconds"][is_due].mean() + (period - 1) * others.mean()) / period
    is_missed = is_heavy & (warm["timed"] == 0)
    return float((warm if is_missed.any() else timed)["seconds"].mean())
