"""`python -m bench compare`: did two runs, or two sets of runs, train the same model, and is one faster?"""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.config.command import overrides_for
from bench.config.fields import Fields
from bench.errors import BadInput, Exit, as_typed
from bench.records import READ_ERRORS, Status
from bench.report.collect import collect_runs, describe_steps_error
from bench.report.pair import Pair, confidence_for
from bench.report.runs import Repeats, Run, by_config, group_by, varying_keys
from bench.report.statistics import Estimate, launches_for
from bench.report.sweeps import FORMATS, metrics
from bench.report.table import one_line

_NOT_IN_TURNS = "A and B were not launched in turns: a lasting change in the machine would count as B's"
_MIXED = "has runs from several machines or versions in one set"


def is_regression(speed: Estimate, threshold: float) -> bool:
    return speed.high < 1 - threshold


def compare(a: Path, b: Path, threshold: float | None) -> Exit:
    with collect_runs([a]) as left, collect_runs([b]) as right:
        problems, sides = [], []
        for name, root, found in (("A", a, left), ("B", b, right)):
            if not found.runs:
                raise BadInput(
                    f"{root} holds only checks of scripts, and compare takes runs. To see checks side by "
                    f"side, run: python -m bench report {shlex.join([str(a), str(b)])}"
                )
            problems += [f"{name}: {folder}: {why}" for folder, why in found.unreadable.items()]
            usable = []
            for run in found.runs:
                if run.record.status == Status.OK or run.record.is_different:
                    usable.append(run)
                else:
                    problems.append(f"{name}: {found.names[run.folder]} is left out: {run.record.status}.")
            sides.append(by_config(usable))
        pairs, unpaired = _pair_up(*sides)
        confidence = confidence_for(len(pairs))
        lines = [f"A  {a}", f"B  {b}"]
        for pair in pairs:
            lines += ["", *_describe(pair, confidence, titled=len(pairs) > 1)]
        if unpaired or problems:
            lines += ["", *unpaired, *problems]
        print(*map(one_line, lines), sep="\n")
        if not pairs and not problems:
            raise BadInput(
                "No run in A has a counterpart in B. Give two runs, or two sweeps of the same values."
            )
        if any(run.record.is_different for run in (*left.runs, *right.runs)):
            return Exit.DIFFERENT
        if threshold is None:
            return Exit.DONE if pairs else Exit.FAILED
        return Exit.FAILED if problems or unpaired else _gate(pairs, confidence, threshold)


def _gate(pairs: Sequence[Pair], confidence: float, threshold: float) -> Exit:
    if not all(pair.same_model()[0] for pair in pairs):
        print("\nThe gate fails: B is not shown to train A's model.")
        return Exit.DIFFERENT
    if any(side.is_disturbed for pair in pairs for side in (pair.a, pair.b)):
        print("\nThe gate cannot judge the speed: other programs disturbed a run. Launch that one again.")
        return Exit.FAILED
    speeds = [speed for pair in pairs if (speed := pair.speed(confidence)) and speed.confidence >= confidence]
    if len(speeds) < len(pairs):
        least = launches_for(confidence)
        raise BadInput(f"With so few timed launches the gate could never fail. Use repeats={least} or more.")
    if slower := sum(is_regression(speed, threshold) for speed in speeds):
        where = f" in {slower} of {len(pairs)} pairs" if len(pairs) > 1 else ""
        print(f"\nThe gate fails: B is more than {100 * threshold:g}% slower{where}.")
        return Exit.CLAIM_FAILED
    print(f"\nThe gate passes: B is not detectably more than {100 * threshold:g}% slower.")
    if (worst := 1 - min(speed.low for speed in speeds)) > threshold:
        print(f"It could still be up to {worst:.0%} slower. More launches, in turns, would narrow that.")
    return Exit.DONE


def _pair_up(left: Sequence[Repeats], right: Sequence[Repeats]) -> tuple[list[Pair], list[str]]:
    """By the keys that vary within a set. Returns the pairs, and a line for each variant that has none."""
    keys = {key for side in (left, right) for key in varying_keys([variant.first.fields for variant in side])}
    entries = [(name, variant) for name, side in (("A", left), ("B", right)) for variant in side]
    pairs, unpaired = [], []
    for group in group_by(entries, lambda entry: repr([entry[1].first.fields.get(key) for key in keys])):
        names = [name for name, _ in group]
        if names == ["A", "B"]:
            pairs.append(Pair(group[0][1], group[1][1]))
            continue
        why = f"is only in {names[0]}" if len(names) == 1 else _MIXED
        unpaired.append(f"{' '.join(overrides_for(group[0][1].first.fields))} {why}.")
    return pairs, unpaired


def _describe(pair: Pair, confidence: float, titled: bool) -> Iterator[str]:
    a, b = pair.a.first, pair.b.first
    if titled:
        yield " ".join(overrides_for(a.fields))
    yield f"same model   {pair.same_model()[1]}"
    left, right = (metrics(side, "loss", "accuracy") for side in (pair.a, pair.b))
    for name in left:
        if left[name] and right[name]:
            yield f"{name:<12} {left[name]:{FORMATS[name]}} in A, {right[name]:{FORMATS[name]}} in B"
    yield f"speed        {_speed(pair, confidence)}"
    for name, side in (("A", pair.a), ("B", pair.b)):
        if side.caveat and side.caveat not in ("different", "not timed"):
            yield f"caution      {name}: {side.caveat}"
        try:
            _ = side.first.steps
        except READ_ERRORS as error:
            yield f"caution      {name}: {describe_steps_error(error)}"
    if any(a.machine[key] != b.machine[key] for key in ("cpu", "cores", "gpus")):
        yield "caution      A and B ran on different hardware, so the speed compares that too"
    if (speed := pair.speed(confidence)) and speed.confidence >= confidence and not pair.in_turns:
        yield f"caution      {_NOT_IN_TURNS}"
    differences = {"config": [a.fields, b.fields], "environment": [_environment(a), _environment(b)]}
    for title, sides in differences.items():
        for key in varying_keys(sides) or [""]:
            values = " in A, ".join(as_typed(side.get(key)) for side in sides)
            yield f"{title:<12} " + (f"{key.removesuffix('.name')}: {values} in B" if key else "the same")


def _speed(pair: Pair, confidence: float) -> str:
    if any(run.record.is_different for run in (*pair.a.runs, *pair.b.runs)):
        return "not compared, since a run is different"
    if pair.a.is_disturbed or pair.b.is_disturbed:
        return "not compared, since other programs disturbed a run"
    if (speed := pair.speed(confidence)) is None:
        return "not compared, since a side has no timed steps"
    origins = " against ".join(dict.fromkeys(side.first.origin for side in (pair.a, pair.b)))
    basis = f"{len(pair.a.timed)} and {len(pair.b.timed)} launches, {origins}"
    if speed.confidence < confidence:
        repeats = max(6, launches_for(confidence))
        return f"no detectable difference: too few launches to tell. Use repeats={repeats} ({basis})"
    if speed.low <= 1 <= speed.high:
        verdict = "no detectable difference"
    else:
        verdict = "B is faster" if speed.median > 1 else "A is faster"
    interval = f"{min(speed.confidence, 0.99):.0%} interval"
    return f"{verdict}: B runs {speed:.3f} times as fast as A ({interval}, {basis})"


def _environment(run: Run) -> Fields:
    fields: Fields = {}
    for name, value in run.record.environment.items():
        if isinstance(value, dict):
            fields |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            fields[name] = value
    return fields
