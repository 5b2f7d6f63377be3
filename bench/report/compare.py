"""`python -m bench compare`: did two runs, or two sets of runs, train the same model, and is one faster?"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.config.command import overrides_for
from bench.config.fields import Fields
from bench.errors import BadInput, Exit, as_typed
from bench.records import DAMAGE, Status
from bench.report.collect import collected, unreadable_steps
from bench.report.formats import one_line
from bench.report.pair import Pair
from bench.report.runs import Launches, Run, by_config, grouped, varying
from bench.report.statistics import CONFIDENCE, Estimate, estimate, launches_for

_NOT_IN_TURNS = "A and B were not launched in turns: a lasting change in the machine would count as B's"


def is_regression(speed: Estimate, threshold: float) -> bool:
    return speed.high < 1 - threshold


def compare(a: Path, b: Path, threshold: float | None) -> Exit:
    with collected([a]) as left, collected([b]) as right:
        troubles, sides = [], []
        for name, found in (("A", left), ("B", right)):
            troubles += [f"{name}: {folder}: {why}" for folder, why in found.unreadable.items()]
            unfinished = (
                run for run in found.runs if run.record.status != Status.OK and not run.record.is_different
            )
            troubles += [
                f"{name}: {found.names[run.folder]} is left out: {run.record.status}." for run in unfinished
            ]
            sides.append(
                by_config(
                    [run for run in found.runs if run.record.status == Status.OK or run.record.is_different]
                )
            )
        pairs, lone = _paired(*sides)
        # With several pairs each needs more, or one of them would raise an alarm by chance.
        confidence = 1 - (1 - CONFIDENCE) / max(1, len(pairs))
        lines = [f"A  {a}", f"B  {b}"]
        for pair in pairs:
            lines += ["", *_described(pair, confidence, titled=len(pairs) > 1)]
        lines += [""] * bool(lone or troubles) + lone + troubles
        print(*map(one_line, lines), sep="\n")
        if not pairs and not troubles:
            raise BadInput(
                "No run in A has a counterpart in B. Give two runs, or two sweeps of the same values."
            )
        if any(run.record.is_different for run in (*left.runs, *right.runs)):
            return Exit.DIFFERENT
        if threshold is None:
            return Exit.DONE if pairs else Exit.FAILED
        return Exit.FAILED if troubles or lone else _gate(pairs, confidence, threshold)


def _gate(pairs: Sequence[Pair], confidence: float, threshold: float) -> Exit:
    if not all(pair.sameness()[0] for pair in pairs):
        print("\nThe gate fails: B is not shown to train A's model.")
        return Exit.DIFFERENT
    speeds = [speed for pair in pairs if (speed := pair.speed(confidence)) and speed.confidence >= confidence]
    if len(speeds) < len(pairs):
        least = launches_for(confidence)
        raise BadInput(f"With so few timed launches the gate could never fail. Use repeats={least} or more.")
    if slower := sum(is_regression(speed, threshold) for speed in speeds):
        where = f" in {slower} of {len(pairs)} pairs" * (len(pairs) > 1)
        print(f"\nThe gate fails: B is more than {100 * threshold:g}% slower{where}.")
        return Exit.CLAIM_FAILED
    print(f"\nThe gate passes: B is not detectably more than {100 * threshold:g}% slower.")
    if (worst := 1 - min(speed.low for speed in speeds)) > threshold:
        print(f"It could still be up to {worst:.0%} slower. More launches, in turns, would narrow that.")
    return Exit.DONE


def _paired(left: Sequence[Launches], right: Sequence[Launches]) -> tuple[list[Pair], list[str]]:
    """By the keys that vary within a set. Returns the pairs, and a line for each variant that has none."""
    keys = {key for side in (left, right) for key in varying([variant.first.work for variant in side])}
    entries = [(name, variant) for name, side in (("A", left), ("B", right)) for variant in side]
    pairs, lone = [], []
    for group in grouped(entries, lambda entry: repr([entry[1].first.work.get(key) for key in keys])):
        names = [name for name, _ in group]
        if names == ["A", "B"]:
            pairs.append(Pair(group[0][1], group[1][1]))
            continue
        why = (
            f"is only in {names[0]}"
            if len(names) == 1
            else "has runs from several machines or versions in one set"
        )
        lone.append(f"{' '.join(overrides_for(group[0][1].first.work))} {why}.")
    return pairs, lone


def _described(pair: Pair, confidence: float, titled: bool) -> Iterator[str]:
    a, b = pair.a.first, pair.b.first
    if titled:
        yield " ".join(overrides_for(a.work))
    yield f"same model   {pair.sameness()[1]}"
    for title, field, form in (("loss", "loss", ".4f"), ("accuracy", "test_accuracy", ".2%")):
        if all(figures := [side.figures(field) for side in (pair.a, pair.b)]):
            yield f"{title:<12} {estimate(figures[0]):{form}} in A, {estimate(figures[1]):{form}} in B"
    yield f"speed        {_speed(pair, confidence)}"
    for name, side in (("A", pair.a), ("B", pair.b)):
        if side.obstacle and side.obstacle not in ("different", "not timed"):
            yield f"caution      {name}: {side.obstacle}"
        try:
            _ = side.first.steps
        except DAMAGE as error:
            yield f"caution      {name}: {unreadable_steps(error)}"
    if any(a.machine[key] != b.machine[key] for key in ("cpu", "cores", "gpus")):
        yield "caution      A and B ran on different hardware, so the speed compares that too"
    if (speed := pair.speed(confidence)) and speed.confidence >= confidence and not pair.in_turns:
        yield f"caution      {_NOT_IN_TURNS}"
    for title, sides in (("config", [a.work, b.work]), ("environment", [_environment(a), _environment(b)])):
        for key in varying(sides) or [""]:
            values = " in A, ".join(as_typed(side.get(key)) for side in sides)
            yield f"{title:<12} " + (f"{key.removesuffix('.name')}: {values} in B" if key else "the same")


def _speed(pair: Pair, confidence: float) -> str:
    if any(run.record.is_different for run in (*pair.a.runs, *pair.b.runs)):
        return "not compared, since a run is different"
    if (speed := pair.speed(confidence)) is None:
        return "not compared, since a side has no timed steps"
    origins = " against ".join(dict.fromkeys(side.first.origin for side in (pair.a, pair.b)))
    basis = f"{len(pair.a.timed)} and {len(pair.b.timed)} launches, {origins}"
    if speed.confidence < confidence:
        repeats = max(6, launches_for(confidence))
        return f"no detectable difference: too few launches to tell. Use repeats={repeats} ({basis})"
    said = (
        "no detectable difference" if speed.low <= 1 <= speed.high else f"{'AB'[speed.median > 1]} is faster"
    )
    return (
        f"{said}: B runs {speed:.3f} times as fast as A ({min(speed.confidence, 0.99):.0%} interval, {basis})"
    )


def _environment(run: Run) -> Fields:
    found: Fields = {}
    for name, value in run.record.environment.items():
        found |= (
            {f"{name}.{key}": own for key, own in value.items()} if isinstance(value, dict) else {name: value}
        )
    return found
