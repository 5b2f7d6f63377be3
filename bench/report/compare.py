"""`python -m bench compare`: did two runs, or two sets of runs, train the same model, and is one faster?

The configs of side A are paired with those of side B, by the keys that vary within a side. Each pair is
described, and with a threshold the pairs together decide a gate.
"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.config.command import overrides_for
from bench.config.fields import Fields
from bench.config.schema import METHOD_KEYS
from bench.config.target import idle_keys
from bench.errors import BadInput, Exit, as_typed, listed
from bench.records import READ_ERRORS, STEPS, Status, Verdict
from bench.report.collect import collect_runs, describe_steps_error
from bench.report.columns import FORMATS, cells
from bench.report.ranking import confidence_for, ran_in_turns, speed_ratio
from bench.report.runs import SAME_MATHEMATICS, Repeats, Run, by_config, conflicts, group_by, varying_keys
from bench.report.statistics import Estimate, launches_for
from bench.report.table import format_speed, one_line

_FIRST_LOSS_TOLERANCE, _SECOND_LOSS_TOLERANCE = 1e-4, 1e-3
_RATE_TOLERANCE = 1e-4  # a spreadsheet may have rounded the file
_LOSSY_KEYS = (
    *("backend", "backend.compression", "backend.powersgd_rank", *METHOD_KEYS),
    *("backend.factory", "backend.hook", "backend.args"),
)
_MIXED = "has runs from several machines or versions in one set"

Pair = tuple[Repeats, Repeats]  # the launches of one config, from A and from B


@dataclass(frozen=True)
class ComparedPair:
    """What is found for one config that both sides have."""

    a: list[str]  # the launches, by the names that `bench.load` gives them
    b: list[str]
    same_model: bool
    speed_ratio: Estimate | None  # B's speed over A's
    lines: list[tuple[str, str]]  # as they are printed: a label and its text


def compare(a: Path, b: Path, threshold: float | None) -> tuple[Exit, list[ComparedPair], list[str]]:
    """Print the comparison. Return the command's status, the pairs, and a line on each run that is in none.

    `threshold` is the gate's share of the speed.
    """
    with collect_runs([a]) as left, collect_runs([b]) as right:
        problems, usable = [], dict[str, list[Run]](A=[], B=[])
        for name, root, found in (("A", a, left), ("B", b, right)):
            if not found.runs:
                holds = "only checks of scripts" if found.checks else "no run"
                fix = f"To set checks side by side: python -m bench report {shlex.join([str(a), str(b)])}"
                raise BadInput(f"{root} holds {holds}, and compare takes runs. {fix}")
            problems += [f"{name}: {folder}: {why}" for folder, why in found.unreadable.items()]
            for run in found.runs:
                if run.record.status == Status.OK or run.record.is_different:
                    usable[name].append(run)
                else:
                    problems.append(f"{name}: {found.names[run.folder]} is left out: {run.record.status}.")
        pairs, unpaired = _pair_up(by_config(usable["A"]), by_config(usable["B"]))
        confidence = confidence_for(len(pairs))
        lines, compared = [f"A  {a}", f"B  {b}"], []
        for in_a, in_b in pairs:
            pair = ComparedPair(
                [left.names[run.folder] for run in in_a.runs],
                [right.names[run.folder] for run in in_b.runs],
                same_model(in_a, in_b)[0],
                None if _why_not_speed(in_a, in_b) else speed_ratio(in_a, in_b, confidence),
                list(_describe(in_a, in_b, confidence)),
            )
            compared.append(pair)
            lines += ["", " ".join(overrides_for(in_a.first.fields))] if len(pairs) > 1 else [""]
            lines += [f"{label:<12} {text}" for label, text in pair.lines]
        if unpaired or problems:
            lines += ["", *unpaired, *problems]
        print(*map(one_line, lines), sep="\n")
        if not pairs and not problems:
            fix = "Give two runs, or two sweeps of the same values."
            raise BadInput(f"No run in A has a counterpart in B. {fix}")
        if any(run.record.is_different for run in (*left.runs, *right.runs)):
            status = Exit.DIFFERENT
        elif threshold is None:
            status = Exit.DONE if pairs else Exit.FAILED
        else:
            status = Exit.FAILED if problems or unpaired else _gate(pairs, confidence, threshold)
        return status, compared, [*unpaired, *problems]


def is_regression(speed: Estimate, threshold: float) -> bool:
    """Return whether the whole interval of a speed ratio is slower than the threshold allows."""
    return speed.high < 1 - threshold


def _gate(pairs: Sequence[Pair], confidence: float, threshold: float) -> Exit:
    """Pass only if every pair trains one model, and no B is detectably slower by more than the threshold."""
    if not all(same_model(a, b)[0] for a, b in pairs):
        print("\nThe gate fails: B is not shown to train A's model.")
        return Exit.DIFFERENT
    if any(a.is_disturbed or b.is_disturbed for a, b in pairs):
        print("\nThe gate cannot judge the speed: other programs disturbed a run. Launch that one again.")
        return Exit.FAILED
    every = (speed_ratio(a, b, confidence) for a, b in pairs)
    speeds = [speed for speed in every if speed and speed.confidence >= confidence]
    if len(speeds) < len(pairs):
        least = launches_for(confidence)
        raise BadInput(f"With so few timed launches the gate could never fail. Use repeats={least} or more.")
    slower = sum(is_regression(speed, threshold) for speed in speeds)
    if slower:
        where = f" in {slower} of {len(pairs)} pairs" if len(pairs) > 1 else ""
        print(f"\nThe gate fails: B is more than {100 * threshold:g}% slower{where}.")
        return Exit.CLAIM_FAILED
    print(f"\nThe gate passes: B is not detectably more than {100 * threshold:g}% slower.")
    worst = 1 - min(speed.low for speed in speeds)
    if worst > threshold:
        print(f"It could still be up to {worst:.0%} slower. More launches, in turns, would narrow that.")
    return Exit.DONE


def _pair_up(left: Sequence[Repeats], right: Sequence[Repeats]) -> tuple[list[Pair], list[str]]:
    """Return the pairs, and a line for each config that has no counterpart."""
    keys = {key for side in (left, right) for key in varying_keys([variant.first.fields for variant in side])}
    entries = [(name, variant) for name, side in (("A", left), ("B", right)) for variant in side]
    pairs, unpaired = [], []
    for group in group_by(entries, lambda entry: repr([entry[1].first.fields.get(key) for key in keys])):
        names, variants = zip(*group, strict=True)
        if names == ("A", "B"):
            pairs.append((variants[0], variants[1]))
        else:
            why = f"is only in {names[0]}" if len(names) == 1 else _MIXED
            unpaired.append(f"{' '.join(overrides_for(variants[0].first.fields))} {why}.")
    return pairs, unpaired


def _describe(a: Repeats, b: Repeats, confidence: float) -> Iterator[tuple[str, str]]:
    """Yield the labelled lines about one pair."""
    yield "same model", same_model(a, b)[1]
    for column in ("loss", "accuracy"):
        in_a, in_b = cells(a)[column], cells(b)[column]
        if in_a and in_b:
            yield column, f"{in_a:{FORMATS[column]}} in A, {in_b:{FORMATS[column]}} in B"
    speed = speed_ratio(a, b, confidence)
    if a.speeds and b.speeds and not _why_not_speed(a, b):
        yield "samples/s", f"{format_speed(a.speed)} in A, {format_speed(b.speed)} in B, sustained"
    yield "speed", _speed_in_words(a, b, speed, confidence)
    for name, side in (("A", a), ("B", b)):
        if side.caveat not in ("", "different", "not timed"):
            yield "caution", f"{name}: {side.caveat}"
        try:
            _ = side.first.steps
        except READ_ERRORS as error:
            yield "caution", f"{name}: {describe_steps_error(error)}"
    if any(a.first.machine[key] != b.first.machine[key] for key in ("cpu", "cores", "gpus")):
        yield "caution", "A and B ran on different hardware, so the speed compares that too"
    if speed and speed.confidence >= confidence and not ran_in_turns(a, b):
        yield "caution", "A and B were not launched in turns: a change in the machine would count as B's"
    environments = [_by_dotted_key(side.first.record.environment) for side in (a, b)]
    for label, sides in (("config", [a.first.fields, b.first.fields]), ("environment", environments)):
        keys = varying_keys(sides)
        for key in keys:
            in_a, in_b = (as_typed(side.get(key)) for side in sides)
            yield label, f"{key.removesuffix('.name')}: {in_a} in A, {in_b} in B"
        if not keys:
            yield label, "the same"


def _why_not_speed(a: Repeats, b: Repeats) -> str:
    """Return why the sides' speeds would say nothing, or ""."""
    if any(run.record.is_different for run in (*a.runs, *b.runs)):
        return "a run is different"
    return "other programs disturbed a run" if a.is_disturbed or b.is_disturbed else ""


def _speed_in_words(a: Repeats, b: Repeats, speed: Estimate | None, confidence: float) -> str:
    obstacle = _why_not_speed(a, b)
    if obstacle or speed is None:
        return f"not compared, since {obstacle or 'a side has no timed steps'}"
    origins = " against ".join(dict.fromkeys([a.first.origin, b.first.origin]))
    basis = f"{len(a.timed)} and {len(b.timed)} launches, {origins}"
    if speed.confidence < confidence:
        repeats = max(6, launches_for(confidence))
        return f"no detectable difference: too few launches to tell. Use repeats={repeats} ({basis})"
    if speed.low <= 1 <= speed.high:
        verdict = "no detectable difference"
    else:
        verdict = "B is faster" if speed.median > 1 else "A is faster"
    interval = f"{min(speed.confidence, 0.99):.0%} interval"
    if (a.is_lossy or b.is_lossy) and not same_model(a, b)[0]:
        return (
            f"not ranked: B's steps run {speed:.3f} times as fast as A's ({interval}, {basis}), but a lossy "
            "method may need more of them. Run both in one sweep with target_accuracy"
        )
    return f"{verdict}: B runs {speed:.3f} times as fast as A ({interval}, {basis})"


def _by_dotted_key(environment: Fields) -> Fields:
    fields: Fields = {}
    for name, value in environment.items():
        fields |= {f"{name}.{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
    return fields


def same_model(a: Repeats, b: Repeats) -> tuple[bool, str]:
    """Return whether B is shown to train A's model, and the answer in words."""
    sides, runs = {"A": a, "B": b}, [*a.runs, *b.runs]
    for name, side in sides.items():
        for record in (run.record for run in side.runs if run.record.is_different):
            why = f": {record.finding.message}" if record.finding else ""
            return False, f"no: {name} is different{why}"
    hashes = {run.record.weights_sha256 for run in runs}
    if len(hashes) == 1 and None not in hashes:
        return True, "yes, in every bit"
    doubt = _doubt(a.first, b.first, runs)
    if doubt:
        return False, doubt
    lossy = [name for name, side in sides.items() if side.first.record.verdict == Verdict.APPROXIMATE]
    if len(lossy) == 1:
        return False, f"approximately: {lossy[0]} is lossy by declaration"
    if lossy:
        keys = [key for key in _LOSSY_KEYS if key not in idle_keys(a.first.backend_kind)]
        # Each rank compresses or drifts by itself, so under most methods the number of ranks matters too.
        keys += ["nodes", "nproc_per_node"] if a.first.backend_kind == "topk" or a.first.may_drift else []
        compress_alike = all(a.first[key] == b.first[key] for key in keys)
        return compress_alike, "approximately: A and B are lossy by declaration"
    if a.first["script"]:
        return True, "yes, apart from rounding: the weights differ, but both began alike and are consistent"
    return True, "yes, apart from rounding: the weights differ, but each step follows the same reference"


def _doubt(a: Run, b: Run, runs: Sequence[Run]) -> str:
    """Return why more than rounding may part the runs' weights, or "". `a` and `b` stand for the sides."""
    keys = varying_keys([_mathematics(run) for run in runs])
    if keys:
        return f"no: they differ in {listed(key.removesuffix('.name') for key in keys)}"
    verdicts = {run.record.verdict for run in runs}
    if Verdict.UNCHECKED in verdicts:
        return "unknown: the weights differ, and a run is unchecked"
    # Each verdict is against the reference of its own code, and the two references may differ.
    try:
        gap = _early_gap(a, b, is_lossy=Verdict.APPROXIMATE in verdicts)
    except READ_ERRORS:
        return f"unknown: the weights differ, and a {STEPS} cannot be read"
    if gap:
        return gap
    code = ("commit", "lockstep")
    is_alike = a.reference == b.reference and a.key_without("label", *code) == b.key_without("label", *code)
    if verdicts == {Verdict.IDENTICAL} and is_alike and a.key_without("label") != b.key_without("label"):
        return "unknown: each is identical to its reference and only the code differs, but so do the weights"
    if conflicts(runs):
        return "unknown: the config is the same and each run is identical, but the weights differ"
    return ""


def _mathematics(run: Run) -> Fields:
    """Return all that decides the run's result, apart from rounding."""
    ignored = {*SAME_MATHEMATICS, "gpus", "device", "steps", "epochs"}
    every = (run.fields | run.inputs).items()
    depends_on_ranks = run["sampler"] != "seeded" or run["same_masks"] or bool(run["script"])
    if run["script"]:  # it computes the same whether or not it then waits
        ignored |= {"paced"}
    return {key: value for key, value in every if ignored.isdisjoint([key, key.partition(".")[0]])} | {
        "global_batch": run.samples_per_step,
        "steps": run.record.steps,
        "ranks": depends_on_ranks and run.ranks,
        "decisions": [vars(decision) for decision in run.record.decisions],
    }


def _early_gap(a: Run, b: Run, is_lossy: bool) -> str:
    """Compare what rounding has had no time to amplify: the plan of the steps, and the first losses."""
    left, right = a.steps, b.steps
    planned = {"samples": "batches"}
    if not (a["lr_scaling"] in ("adascale", "lena") or a["warmup"] == "adaptive" or a["adaptive_batch"]):
        planned["lr"] = "rates"  # since these do not follow the gradients
    no = "no:" if a["script"] else "no: each follows its own reference, but"
    for column, words in planned.items():
        alike = np.isclose(left[column], right[column], rtol=_RATE_TOLERANCE, atol=0, equal_nan=True)
        if not alike.all():
            return f"{no} their {words} differ at step {alike.argmin()}"
    gaps = (left["loss"] / right["loss"] - 1).abs()
    if gaps.iloc[0] > _FIRST_LOSS_TOLERANCE:
        return f"{no} their first losses differ"
    if a["script"] and np.isnan(gaps.iloc[0]):
        return "unknown: the weights differ, and the script's loss was not seen"
    # A deep model's first update may amplify rounding this much, so it is no proof.
    is_other_code = a.machine["commit"] != b.machine["commit"]
    if is_other_code and not is_lossy and (gaps[1:2] > _SECOND_LOSS_TOLERANCE).any():
        return "unknown: the code differs, and after one update so do the losses"
    return ""
