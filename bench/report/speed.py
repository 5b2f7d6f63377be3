"""What one run's timed steps say about its speed.

That is its samples over time, whether other programs disturbed it, who held it up, and whether the speed
shifted on the way. All of it comes from steps.csv, so that an early record is judged by today's rules too.
A cause is named only where the measurements single it out. docs/speed.md gives the rules in words.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.records import PHASES, Record, Shift, Straggler, backend_kind, is_own_backend, write_atomically

# From this share of the steps' time on, waiting for other programs spoils a speed.
LEAST_DISTURBANCE = 0.1
_LEAST_CORES_OF_OTHERS = 0.25
# Where the other programs were not measured, the wait must be more than a run's own threads cause. In the
# published runs with a core for each rank, that was at most 29% of a step, or 63% beside BytePS's servers.
_MOST_OWN_WAIT, _MOST_OWN_WAIT_WITH_HELPERS = 1 / 3, 2 / 3
# A step is heavy if its exchange and update take longer than usual by this share of a usual step.
_HEAVY = 0.5
_LEAST_SHARE_OF_PERIODS = 0.75
_LEAST_STEPS = 5  # for a straggler, and on each side of a shift
_LEAST_SHIFT = 1.3
_LEAST_SHARE_OF_SHIFT = 0.75  # which one part of the step must account for, to be its cause
# A straggler is the slowest in this share of the steps, by this ratio, and by this share of a step.
_LEAST_SHARE_OF_STEPS, _LEAST_RATIO, _LEAST_SHARE_OF_STEP = 0.9, 1.25, 0.1
# Ranks on one machine have the same hardware, and its cores differ by up to this from moment to moment.
_LEAST_RATIO_ON_ONE_MACHINE = 1.75

Lap = tuple[str, float, float]  # a phase, with its start and its end in seconds


@dataclass(frozen=True)
class Hosts:
    """Where a run's ranks were, which decides what may be blamed for a slow step."""

    by_rank: Sequence[str]
    have_network: bool  # real or emulated, and not loopback
    share_a_machine: bool


@dataclass(frozen=True)
class Cycle:
    """The steps of a backend that exchanges once in a period."""

    period: int
    offset: int  # of the heavy step within a period
    heavy: pd.DataFrame
    light: pd.DataFrame

    def heavy_before(self, steps: NDArray[np.int_]) -> NDArray[np.int_]:
        """Count the heavy steps among the first so many."""
        return (steps + self.period - 1 - self.offset) // self.period


def timed_steps(steps: pd.DataFrame, first_step: int, is_adaptive: bool) -> pd.DataFrame:
    """Return the timed steps since the last resume, as earlier ones may have had another machine."""
    timed: pd.DataFrame = steps[(steps["timed"] == 1) & (steps["step"] >= first_step)]
    if is_adaptive and len(timed):  # steps of other sizes would only blur the figures
        timed = timed[timed["samples"] == timed["samples"].iloc[-1]]
    return timed


def percentiles(timed: pd.DataFrame) -> dict[str, dict[str, float]]:
    columns = {"step": "seconds"} | {phase: phase for phase in PHASES}
    return {
        name: {f"p{share}": float(timed[column].quantile(share / 100)) for share in (50, 90, 99)}
        for name, column in columns.items()
    }


def samples_over_time(record: Record, steps: pd.DataFrame, timed: pd.DataFrame) -> float | None:
    """Return the speed that the run would keep up, or None if it was too short to show that."""
    seconds = lasting_mean(record, steps, timed, "seconds")
    return None if seconds is None else float(timed["samples"].mean()) / seconds


def lasting_mean(record: Record, steps: pd.DataFrame, timed: pd.DataFrame, column: str) -> float | None:
    """Return the mean that a column would have in a long run, from `timed`, which is a part of `steps`.

    Most backends do the same in every step, so the timed ones are a fair sample. `local_sgd` and the user's
    own may exchange only now and then, perhaps always in a step that is not timed, such as an epoch's last.
    The clock stops for checks, so a replayed step's seconds are as good as a timed one's but for some noise.
    """
    cycle = find_cycle(record, steps, timed)
    if cycle:  # by the period and not by their count, since a run seldom holds a whole number of periods
        heavy, light = cycle.heavy[column].mean(), cycle.light[column].mean()
        return float(heavy + (cycle.period - 1) * light) / cycle.period
    if _declared_period(record) > 1:
        return None
    warm = _warm(steps, timed)
    is_missed = _is_heavy(record, warm) & (warm["timed"] == 0)
    return float((warm if is_missed.any() else timed)[column].mean())


def find_cycle(record: Record, steps: pd.DataFrame, timed: pd.DataFrame) -> Cycle | None:
    """Return the period of a rare exchange with the steps of either kind, if the run has both kinds.

    `local_sgd` declares its period. That of the user's own backend is found from the steps that took long.
    """
    warm, period = _warm(steps, timed), _declared_period(record)
    offset = period - 1
    if period == 1:
        is_heavy = _is_heavy(record, warm)
        heavy = warm["step"][is_heavy]
        if len(heavy) < 2:
            return None
        period = int(heavy.diff().mode()[0])
        offset = int((heavy % period).mode()[0])
        if is_heavy[warm["step"] % period == offset].mean() < _LEAST_SHARE_OF_PERIODS:
            return None
    due, others = warm[warm["step"] % period == offset], timed[timed["step"] % period != offset]
    return Cycle(period, offset, due, others) if len(due) and len(others) else None


def _declared_period(record: Record) -> int:
    backend = record.config["backend"]
    return int(backend["period"]) if backend_kind(backend) == "local_sgd" and record.world_size > 1 else 1


def _warm(steps: pd.DataFrame, timed: pd.DataFrame) -> pd.DataFrame:
    warm: pd.DataFrame = steps[steps["step"] >= timed["step"].iloc[0]]
    return warm


def _is_heavy(record: Record, warm: pd.DataFrame) -> "pd.Series[bool]":
    """Return for each step whether the user's backend did far more in it than it usually does."""
    if not (is_own_backend(record.config["backend"]) and {"exchange", "optimizer"} <= set(warm.columns)):
        return pd.Series(False, warm.index)
    late = warm["exchange"] + warm["optimizer"]
    return late.gt(late.quantile(0.25) + _HEAVY * warm["seconds"].quantile(0.25))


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


def find_straggler(timed: pd.DataFrame, hosts: Hosts) -> Straggler | None:
    """Return a rank that nearly always computed far longer than the quickest with as many micro-batches."""
    if len(timed) < _LEAST_STEPS:
        return None
    rank = int(timed["slowest_rank"].mode()[0])
    slowest, quickest = _slowest_compute(timed), timed["least_compute"]
    least_ratio = _LEAST_RATIO
    if hosts.share_a_machine:  # time in the queue for a core says nothing of the rank
        slowest = slowest - timed.get("cpu_wait", timed["seconds"])
        least_ratio = _LEAST_RATIO_ON_ONE_MACHINE
    is_behind = (
        (timed["slowest_rank"] == rank)
        & (slowest >= least_ratio * quickest)
        & (slowest - quickest >= _LEAST_SHARE_OF_STEP * timed["seconds"])
    )
    if is_behind.mean() < _LEAST_SHARE_OF_STEPS:
        return None
    return Straggler(rank, hosts.by_rank[rank], float((_slowest_compute(timed) / quickest).median()))


def data_share(timed: pd.DataFrame, rank: int) -> float:
    """Return the share of `data` in a rank's own work. A row has the phases of its slowest rank."""
    if not {"slowest_rank", *PHASES} <= set(timed.columns):
        return 0.0
    own = timed[timed["slowest_rank"] == rank]
    work = float(_slowest_compute(own).sum())
    return float(own["data"].sum()) / work if work else 0.0


def describe_loading(ratio: float, share: float) -> str | None:
    """Return how slow a straggler is if `share` of its work is `data`, or None if it only computes."""
    if share < _LEAST_SHARE_OF_STEP:
        return None
    return f"{ratio:.2f} times as long as the quickest rank to load and compute, {share:.0%} of it in `data`"


def find_shift(timed: pd.DataFrame, hosts: Hosts) -> Shift | None:
    """Return the step that best parts the run in two, if the parts are far apart and hardly overlap."""
    count = len(timed)
    if count < 2 * _LEAST_STEPS:
        return None
    # A running median, so that a single slow step cannot pull the split towards itself.
    smooth = np.log(timed["seconds"].rolling(3, center=True).median().fillna(timed["seconds"]).to_numpy())
    sizes = np.arange(_LEAST_STEPS, count - _LEAST_STEPS + 1)
    # The best split leaves the most variance between the two parts.
    contrast = np.cumsum(smooth - smooth.mean())[sizes - 1] ** 2 / (sizes * (count - sizes))
    split = int(sizes[contrast.argmax()])
    before, after = timed.iloc[:split], timed.iloc[split:]
    fast, slow = sorted((before, after), key=lambda part: part["seconds"].median())
    is_far = slow["seconds"].median() >= _LEAST_SHIFT * fast["seconds"].median()
    if not is_far or slow["seconds"].quantile(0.2) <= fast["seconds"].quantile(0.8):
        return None
    step = int(after["step"].iloc[0])
    seconds = float(before["seconds"].median()), float(after["seconds"].median())
    cause = _cause_of_shift(fast, slow, hosts)
    if isinstance(cause, Straggler):
        return Shift(step, "rank", cause.rank, *seconds, cause.host, cause.ratio)
    return Shift(step, cause, None, *seconds)


def _cause_of_shift(fast: pd.DataFrame, slow: pd.DataFrame, hosts: Hosts) -> Straggler | str:
    """Return what accounts for most of the difference: "compute", a straggler, "network" or "unknown"."""

    def growth(column: str) -> float:
        return float(slow[column].median() - fast[column].median())

    enough = _LEAST_SHARE_OF_SHIFT * growth("seconds")
    if growth("least_compute") >= enough:
        return "compute"
    straggler = find_straggler(slow, hosts)
    of_slowest = _slowest_compute(slow).median() - _slowest_compute(fast).median()
    if straggler and of_slowest - growth("least_compute") >= enough:
        return straggler
    exchange = growth("exchange")
    if hosts.share_a_machine and "cpu_wait" in slow:  # emulated links also slow down when the cores are full
        exchange -= max(0.0, growth("cpu_wait"))
    return "network" if hosts.have_network and exchange >= enough else "unknown"


def _slowest_compute(steps: pd.DataFrame) -> pd.Series:
    return steps[[phase for phase in PHASES if phase != "exchange"]].sum(axis=1)


def write_trace(path: Path, ranks: Sequence[Sequence[tuple[int, Sequence[Lap]]]]) -> None:
    """Write each rank's numbered steps in the Trace Event format, which ui.perfetto.dev opens."""
    origin = min(laps[0][1] for steps in ranks for _, laps in steps)
    events: list[dict[str, Any]] = []
    for rank, steps in enumerate(ranks):
        track = {"pid": rank + 1, "tid": rank + 1}
        events.append({"ph": "M", "name": "process_name", **track, "args": {"name": f"rank {rank}"}})
        for step, laps in steps:
            for name, *times in [(f"step {step}", laps[0][1], laps[-1][2]), *laps]:
                start, end = (round(1e6 * (seconds - origin)) for seconds in times)
                if end > start:
                    events.append({"ph": "X", "name": name, **track, "ts": start, "dur": end - start})
    write_atomically(path, json.dumps({"traceEvents": events}).encode())
