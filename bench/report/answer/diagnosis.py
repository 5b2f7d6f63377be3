"""Finds each workload's answer: how well its present config scales, and what holds that back.

An answer is about the largest layout whose speed can be used.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from bench.errors import listed, plural
from bench.report.answer.advice import advice_for
from bench.report.answer.rivals import (
    CHOICES,
    LAYOUT,
    Rivals,
    overrides_apart,
    same_choices,
    why_unfit,
)
from bench.report.answer.schema import Bottleneck, Culprit, Scalability, WorkloadAnswer
from bench.report.runs import DISTURBED, Repeats, Run, group_by
from bench.report.scaling import Efficiency, efficiencies, layout_of, only_exchanges
from bench.report.speed import describe_loading

_NO_BEARING = ("seed", "lr")  # on the speed, so one answer serves all their values
_LEAST_SHARE = 0.1  # of a step, for a phase to be what holds it back
_GOOD_EFFICIENCY = 0.8
_FOR_CAVEAT = {
    "more ranks than cores": "Use fewer, or emulate: launcher=emulated link=10gbit paced=true paced_speed=N",
    DISTURBED: "Run it again on a quiet machine",
    "the emulation fell short": "Raise time_scale",
    "not timed": "Use more steps",
}


def answers(variants: Sequence[Repeats]) -> list[WorkloadAnswer]:
    """Return an answer for each workload of which a run was timed."""
    points = {id(point.variant): point for point in efficiencies(variants)}
    baselines = {id(point.baseline) for point in points.values() if point.run.ranks > 1}
    candidates = [
        variant
        for variant in variants
        if variant.speeds and id(variant) not in baselines and not variant.first.has_injected_mistake
        if variant.first.ranks == 1 or variant.first["backend"] != "serial"  # which only plays the ranks
        if not variant.first["target_accuracy"]  # whose answer is its time to that
    ]
    every = group_by(candidates, lambda variant: variant.first.key_without(*LAYOUT, *CHOICES))
    alike = group_by(every, lambda work: work[0].first.key_without(*LAYOUT, *CHOICES, *_NO_BEARING))
    workloads = [same[0] for same in alike]
    runs = [workload[0].first for workload in workloads]
    return [_answer(_title(work[0].first, runs), work, points) for work in workloads]


def _title(run: Run, runs: Sequence[Run]) -> str:
    """Return what a workload trains, with the overrides that tell it from the others that train the same."""
    namesakes = [other for other in runs if other.task == run.task]
    unsaid = (*LAYOUT, *CHOICES, *_NO_BEARING)
    words = [
        w for w in overrides_apart(run, namesakes) if w.partition("=")[0].partition(".")[0] not in unsaid
    ]
    if any(other["script"] != run["script"] for other in namesakes):
        return shlex.join(run["script"]) + (f", with {' '.join(words)}" if words else "")
    return " ".join([run.task, *words])


def _answer(title: str, workload: Sequence[Repeats], points: Mapping[int, Efficiency]) -> WorkloadAnswer:
    """Return one workload's answer. `points` has the efficiencies, by the identity of their configs."""
    layouts = map(Rivals, group_by(workload, lambda variant: layout_of(variant.first)))
    rivals = max(layouts, key=lambda one: (one.run.ranks > 1, not one.present.caveat, one.run.ranks))
    present, run = rivals.present, rivals.run
    along = [points[id(v)] for v in workload if v.first.ranks > 1 and same_choices(v.first, run)]
    bottleneck = _bottleneck(present, points.get(id(present)))
    scaling = _scalability(run, along)
    if run["script"] and run.samples_per_step:  # no key gives the number, and it may be miscounted
        counted = f"{plural(run.samples_per_step, 'sample')} counted in a step on {plural(run.ranks, 'rank')}"
        scaling = replace(scaling, text=f"{scaling.text} ({counted})")
    return WorkloadAnswer(
        workload=title,
        present=run.strategy_in_words or rivals.name(present),
        ranks=run.ranks,
        origin=run.origin,
        scaling=scaling,
        bottleneck=bottleneck,
        advice=advice_for(rivals, bottleneck.culprit),
    )


def _scalability(run: Run, points: Sequence[Efficiency]) -> Scalability:
    """Return how the present config scales. `points` are its layouts of several ranks."""
    points = sorted(points, key=lambda point: point.run.ranks)
    known = [(point, point.value.median) for point in points if point.value]
    if not known:
        caveats = [_why_unknown(point) for point in points if point.baseline]
        if caveats:
            return Scalability(f"not known: {caveats[-1]}")
        return Scalability("not measured", command=_sweep_over_ranks(run))
    largest, efficiency = known[-1]
    is_ambiguous = len({point.run.ranks for point in points}) < len(points)

    def size(point: Efficiency) -> str:
        return f"{point.layout} ranks" if is_ambiguous else plural(point.run.ranks, "rank")

    batch = "a fixed global batch" if largest.kind == "strong" else "a batch that grows with the ranks"
    text = (
        f"efficiency {listed(f'{value:.2f} on {size(point)}' for point, value in known)}, which is "
        f"{efficiency * largest.run.ranks:.2f} times one process's speed, with {batch}"
    )
    left_out = [point for point in points if point.caveat]
    if left_out:
        text += f". Not known on {listed(map(size, left_out))}: {_why_unknown(left_out[-1])}"
    return Scalability(text, largest.kind, {point.run.ranks: value for point, value in known})


def _why_unknown(point: Efficiency) -> str:
    if point.variant.caveat:
        return why_unfit(point.variant)
    return f"in the one-process run, {point.caveat}" if point.baseline else point.caveat


def _sweep_over_ranks(run: Run) -> str | None:
    """Return a command that measures the run's efficiency, if its layout can simply be made smaller."""
    has_list = isinstance(run["nodes"], list) or isinstance(run["nproc_per_node"], list)
    if has_list or run["link_changes"] or run["pace_changes"] or run["adaptive_batch"]:
        return None
    if only_exchanges(run.config) or run["backend"] == "serial" or run["backend.shard"]:
        return None
    if run.ranks == 1 and run.record.environment["launcher"] not in ("local", "emulated"):
        return None  # the job that was started may have no second rank
    if run.nodes == 1 < run.ranks:
        return run.command_with("nodes=1", f"nproc_per_node=1,{run.ranks}", without=["gpus"])
    return run.command_with(f"nodes=1,{max(2, run.nodes)}")


def _bottleneck(present: Repeats, point: Efficiency | None) -> Bottleneck:
    run = present.first
    if present.caveat:
        fix = _FOR_CAVEAT.get(present.caveat)
        return Bottleneck(Culprit.UNKNOWN, f"not known: {why_unfit(present)}" + (f". {fix}" if fix else ""))
    stragglers = [launch.record.straggler for launch in present.runs if launch.record.straggler]
    slow = max(group_by(stragglers, lambda straggler: straggler.rank), key=len, default=[])
    if 2 * len(slow) > len(present.runs):
        ratio = median(straggler.ratio for straggler in slow)
        rank, host = slow[0].rank, slow[0].host
        loading = describe_loading(ratio, median(launch.data_share_of(rank) for launch in present.runs))
        does = f"takes {loading}" if loading else f"computes {ratio:.2f} times as long as the quickest"
        return Bottleneck(Culprit.STRAGGLER, f"a straggler: rank {rank}, on {host}, {does}")
    phases = present.mean_phases
    step = sum(phases.values())
    shares = {culprit: phases[culprit] / step for culprit in (Culprit.EXCHANGE, Culprit.DATA)}
    if run.ranks == 1:
        del shares[Culprit.EXCHANGE]
    names = {
        Culprit.EXCHANGE: "the exchange",
        Culprit.DATA: "the loader, or other work between the passes," if run["script"] else "the loader",
    }
    worst = max(shares, key=shares.__getitem__)
    if shares[worst] >= _LEAST_SHARE:
        return Bottleneck(worst, f"{names[worst]} takes {shares[worst]:.0%} of a step", shares[worst])
    named = "loading and the exchange take" if run.ranks > 1 else "loading takes"
    rest = f"{named} {sum(shares.values()):.0%} of a step"
    if point and point.value and point.value.median < _GOOD_EFFICIENCY:
        return Bottleneck(Culprit.UNKNOWN, f"a sample's compute takes longer than in one process, and {rest}")
    return Bottleneck(Culprit.NOTHING, f"nothing: {rest}")
