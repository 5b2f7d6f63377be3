"""This public case sets one node beside two, on links of several rates or with a slowdown in mid-run."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bench.records import LOGS, Record
from bench.records.schema import Claim
from bench.report.plots import plain_ticks, saved_figure
from bench.report.runs import Repeats, Run, by_config
from bench.report.statistics import estimate
from bench.report.summary import describe_setup, notes
from bench.report.table import Row, Table
from bench.studies.outcome import Outcome, all_agree

_CAVEAT = (
    "The report gives neither its gradient's size nor its links. Ours are chosen so that the distant link "
    "and the throttle come near its ratios; the rest follows from them."
)
_FORMATS = {"Mbit/s": "g", "step s": ".2f", "over one node's": ".2f", "throughput over one node's": ".2f"}


def multi_node(runs: Sequence[Run], folder: Path) -> Outcome:
    """When a second node pays, and whether a slowdown in mid-run is blamed on the right thing."""
    variants = [variant for variant in by_config(runs) if variant.timed]
    changing = [v for v in variants if v.first["link_changes"] or v.first["pace_changes"]]
    one_node = [v for v in variants if v.first.nodes == 1]
    two_nodes = [v for v in variants if v not in changing and v not in one_node]
    distant = [v for v in two_nodes if v.first["link_delay"]]
    by_rate = sorted((v for v in two_nodes if v.first["accumulate"] == 1 and v not in distant), key=_mbit)
    if not one_node or not by_rate:
        return Outcome({}, [Claim("there are timed runs on one node and on two", False)])
    one = max(one_node, key=lambda variant: variant.first.ranks)
    nearby = by_rate[-1]

    def row(variant: Repeats) -> Row:
        run, is_changing = variant.first, variant in changing
        seconds = estimate([_step_seconds(launch.record, is_changing) for launch in variant.timed])
        return {
            "arm": f"{run.arm}, after" if is_changing else run.arm,
            "ranks": run.ranks,
            "Mbit/s": _mbit(variant) if variant in two_nodes else None,
            "accumulate": run["accumulate"],
            "verdict": variant.verdict,
            "step s": seconds,
            "over one node's": seconds.median / one.median("step_seconds"),
            "published": _published(run, variant is nearby),
            "throughput over one node's": run.config.samples_per_step / seconds.median / _speed(one),
            "origin": run.origin,
        }

    even = _break_even(by_rate, _speed(one))
    near, *far = (_speed(variant) / _speed(one) for variant in (nearby, *distant))
    limit = (
        f"the second node stops paying below {even:.0f} Mbit/s" if even else "the rates span the break-even"
    )
    logs = (run.folder / LOGS / f"rank{rank}.log" for run in runs for rank in range(run.ranks))
    has_every_log = all(log.exists() and "finished training" in log.read_text() for log in logs)
    claims = [
        all_agree(runs),
        Claim(f"a nearby second node pays: {near:.2f} times the throughput", near > 1),
        Claim(limit, even is not None),
        *(Claim(f"a distant one costs: {gain:.2f} times the throughput", gain < 1) for gain in far),
        *_accumulation(two_nodes),
        *map(_blame, changing),
        Claim("every rank's log reached the run's folder", has_every_log),
    ]
    _plot(by_rate, one, even, changing, folder / "multi_node.png")
    table = Table(map(row, (*one_node, *two_nodes, *changing)), _FORMATS)
    return Outcome({"multi_node": table}, claims, [describe_setup(runs), _CAVEAT, *notes(runs)])


def _published(run: Run, is_nearby: bool) -> str | None:
    """Return the report's seconds for ten batches in this arm, over the 7 to 8 that they took on one node."""
    if run["link_delay"]:
        return "30 to 43"
    if run["link_changes"]:
        return "2.5 or more"
    if run.nodes == 1:
        return "1"
    return "1.0 to 1.3" if is_nearby else None


def _mbit(variant: Repeats) -> float:
    return min(link.bits_per_second for link in variant.first.record.links) / 1e6


def _step_seconds(record: Record, after_shift: bool) -> float:
    return record.shift.seconds_after if after_shift and record.shift else record.step_seconds or 0


def _speed(variant: Repeats) -> float:
    return variant.median("samples_per_second")


def _break_even(by_rate: Sequence[Repeats], speed: float) -> float | None:
    """Return the Mbit/s at which two nodes reach `speed`. A step's time is linear in one over the rate."""
    for slow, fast in itertools.pairwise(by_rate):
        if _speed(slow) < speed <= _speed(fast):
            times = [1 / _speed(fast), 1 / _speed(slow)]
            inverses = [1 / _mbit(fast), 1 / _mbit(slow)]
            return 1 / float(np.interp(1 / speed, times, inverses))
    return None


def _accumulation(two_nodes: Sequence[Repeats]) -> Iterator[Claim]:
    ordered = sorted(two_nodes, key=lambda variant: variant.first["accumulate"])
    for rate in {_mbit(variant) for variant in two_nodes if variant.first["accumulate"] > 1}:
        speeds = [_speed(variant) for variant in ordered if _mbit(variant) == rate]
        gain = speeds[-1] / speeds[0]
        text = f"at {rate:g} Mbit/s more accumulation is always faster, up to {gain:.1f} times"
        yield Claim(text, len(speeds) > 1 and all(a < b for a, b in itertools.pairwise(speeds)))


def _blame(variant: Repeats) -> Claim:
    """Claim that every launch finds the slowdown at its step, and blames what was slowed down."""
    run = variant.first
    changes = run["link_changes"] or run["pace_changes"]
    change = changes[0] if isinstance(changes, list) else changes
    expected = (change["step"], "rank" if "rank" in change else "network", change.get("rank"))
    shifts = [launch.record.shift for launch in variant.runs]
    culprit = f"rank {change['rank']}" if "rank" in change else "the network"
    return Claim(
        f"{run.arm}: the slowdown is found at step {change['step']}, and blamed on {culprit}",
        all(shift and (shift.step, shift.cause, shift.rank) == expected for shift in shifts),
    )


def _plot(
    by_rate: Sequence[Repeats], one: Repeats, even: float | None, changing: Sequence[Repeats], path: Path
) -> None:
    """Draw the gain of a second node by its link's rate, beside the steps of the runs that slow down."""
    with saved_figure(path, 11, 4.5) as figure:
        rates, times = figure.subplots(1, 2)
        mbits = [_mbit(variant) for variant in by_rate]
        rates.plot(mbits, [_speed(variant) / _speed(one) for variant in by_rate], "o-", label="two nodes")
        rates.axhline(1, color="0.4", linewidth=0.8, label="one node")
        if even:
            rates.plot([even], [1], "kx", label=f"break-even, {even:.0f} Mbit/s")
        rates.set(xscale="log", xlabel="link, Mbit/s", ylabel="throughput over one node's", ylim=0)
        rates.set_xticks(mbits)
        plain_ticks(rates.xaxis)
        rates.legend()
        for variant in changing:
            steps = variant.first.steps.query("timed == 1")
            shift = variant.first.record.shift
            cause = f"{shift.cause} at step {shift.step}" if shift else "nothing"
            times.plot(steps["step"], steps["seconds"], ".-", label=f" {variant.first.arm}: found {cause}")
        times.set(xlabel="step", ylabel="seconds", ylim=0)
        times.locator_params("x", integer=True)
        if changing:
            times.legend()
        figure.suptitle(f"{by_rate[0].first['backend']} ({by_rate[0].first.origin})")
