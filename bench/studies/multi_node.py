"""When a second node pays, and whether a slowdown in mid-run is blamed on the right thing."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from bench.records import LOGS
from bench.report.plots import figure_at, plain_ticks
from bench.report.runs import Launches, Run, by_config
from bench.report.statistics import estimate
from bench.report.summary import remarks, set_up
from bench.studies.outcome import Claim, Outcome, all_agree

# The report's seconds for ten batches, over the 7 to 8 that they took on one node.
_PUBLISHED = {"one node": "1", "nearby": "1.0 to 1.3", "distant": "30 to 43", "throttled": "2.5 or more"}
_CAVEAT = (
    "The report gives neither its gradient's size nor its links. Ours are chosen so that the distant link "
    "and the throttle come near its ratios; the rest follows from them."
)


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    variants = [variant for variant in by_config(runs) if variant.timed]
    changing = [v for v in variants if v.first["link_changes"] or v.first["pace_changes"]]
    alone = [v for v in variants if len(v.first.config.ranks_per_node) == 1]
    pairs = [v for v in variants if v not in changing and v not in alone]
    by_rate = sorted(
        (v for v in pairs if v.first["accumulate"] == 1 and not v.first["link_delay"]), key=_mbit
    )
    if not alone or not by_rate:
        return Outcome({}, [Claim("there are timed runs on one node and on two", False)])
    one, nearby = max(alone, key=lambda variant: variant.first.record.world_size), by_rate[-1]

    rows = []
    for variant in (*alone, *pairs, *changing):
        run = variant.first
        kind = "one node" if variant in alone else "nearby" if variant is nearby else ""
        kind = "distant" if run["link_delay"] else "throttled" if run["link_changes"] else kind
        seconds = estimate(_seconds(variant, after_shift=variant in changing))
        speed = run.config.samples_per_step / seconds.median
        rows.append(
            {
                "arm": run.arm + (", after" if variant in changing else ""),
                "ranks": run.record.world_size,
                "Mbit/s": "-" if variant in alone or variant in changing else f"{_mbit(variant):g}",
                "accumulate": run["accumulate"],
                "verdict": variant.verdict,
                "step s": f"{seconds:.2f}",
                "over one node's": f"{seconds.median / median(_seconds(one)):.2f}",
                "published": _PUBLISHED.get(kind, "-"),
                "throughput over one node's": f"{speed / _speed(one):.2f}",
                "origin": run.origin,
            }
        )
    even = _break_even(by_rate, _speed(one))
    claims = [
        all_agree(runs),
        Claim(
            f"a nearby second node pays: {_speed(nearby) / _speed(one):.2f} times the throughput",
            _speed(nearby) > _speed(one),
        ),
        Claim(
            f"the second node stops paying below {even:.0f} Mbit/s"
            if even
            else "the rates span the break-even",
            even is not None,
        ),
        *(
            Claim(
                f"a distant one costs: {_speed(v) / _speed(one):.2f} times the throughput",
                _speed(v) < _speed(one),
            )
            for v in pairs
            if v.first["link_delay"]
        ),
        *_accumulation(pairs),
        *(_blame(variant) for variant in changing),
        Claim("every rank's log reached the run's folder", all(map(_has_every_log, runs))),
    ]
    _plot(by_rate, one, even, changing, folder / "multi_node.png")
    return Outcome({"multi_node": pd.DataFrame(rows)}, claims, [set_up(runs), _CAVEAT, *remarks(runs)])


def _mbit(variant: Launches) -> float:
    return min(link.bits_per_second for link in variant.first.record.links) / 1e6


def _seconds(variant: Launches, after_shift: bool = False) -> list[float]:
    records = [run.record for run in variant.timed]
    return [r.shift.seconds_after if after_shift and r.shift else r.step_seconds or 0 for r in records]


def _speed(variant: Launches) -> float:
    return median(variant.figures("samples_per_second"))


def _break_even(by_rate: Sequence[Launches], speed: float) -> float | None:
    """Between the two measured rates around it, where a step's time is linear in one over the rate."""
    for slow, fast in itertools.pairwise(by_rate):
        if _speed(slow) < speed <= _speed(fast):
            times, inverses = [1 / _speed(fast), 1 / _speed(slow)], [1 / _mbit(fast), 1 / _mbit(slow)]
            return 1 / float(np.interp(1 / speed, times, inverses))
    return None


def _accumulation(pairs: Sequence[Launches]) -> list[Claim]:
    claims = []
    for rate in {_mbit(variant) for variant in pairs if variant.first["accumulate"] > 1}:
        own = sorted((v for v in pairs if _mbit(v) == rate), key=lambda variant: variant.first["accumulate"])
        speeds = [_speed(variant) for variant in own]
        text = (
            f"at {rate:g} Mbit/s more accumulation is always faster, up to {speeds[-1] / speeds[0]:.1f} times"
        )
        claims.append(Claim(text, len(speeds) > 1 and all(a < b for a, b in itertools.pairwise(speeds))))
    return claims


def _blame(variant: Launches) -> Claim:
    run = variant.first
    changes = run["link_changes"] or run["pace_changes"]
    change = changes[0] if isinstance(changes, list) else changes
    right = (change["step"], "rank" if "rank" in change else "network", change.get("rank"))
    shifts = [launch.record.shift for launch in variant.runs]
    culprit = f"rank {change['rank']}" if "rank" in change else "the network"
    return Claim(
        f"{run.arm}: the slowdown is found at step {change['step']}, and blamed on {culprit}",
        all(shift and (shift.step, shift.cause, shift.rank) == right for shift in shifts),
    )


def _has_every_log(run: Run) -> bool:
    logs = (run.folder / LOGS / f"rank{rank}.log" for rank in range(run.record.world_size))
    return all(log.exists() and "finished training" in log.read_text() for log in logs)


def _plot(
    by_rate: Sequence[Launches], one: Launches, even: float | None, changing: Sequence[Launches], path: Path
) -> None:
    with figure_at(path, 11, 4.5) as figure:
        rates, times = figure.subplots(1, 2)
        rates.plot(
            [_mbit(v) for v in by_rate], [_speed(v) / _speed(one) for v in by_rate], "o-", label="two nodes"
        )
        rates.axhline(1, color="0.4", linewidth=0.8, label="one node")
        if even:
            rates.plot([even], [1], "kx", label=f"break-even, {even:.0f} Mbit/s")
        rates.set(xscale="log", xlabel="link, Mbit/s", ylabel="throughput over one node's", ylim=0)
        rates.set_xticks([_mbit(variant) for variant in by_rate])
        plain_ticks(rates.xaxis)
        rates.legend()
        for variant in changing:
            steps, shift = variant.first.steps.query("timed == 1"), variant.first.record.shift
            said = f"{shift.cause} at step {shift.step}" if shift else "nothing"
            times.plot(steps["step"], steps["seconds"], ".-", label=f" {variant.first.arm}: found {said}")
        times.set(xlabel="step", ylabel="seconds", ylim=0)
        times.locator_params("x", integer=True)
        if changing:
            times.legend()
        figure.suptitle(f"{by_rate[0].first['backend']} ({by_rate[0].first.origin})")
