"""`python -m bench compare`: did two runs, or two sets of runs, train the same model, and is one faster?"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.analysis.statistics import CONFIDENCE, Estimate, unpaired_ratio
from bench.config.command import overrides_for
from bench.config.fields import Fields
from bench.errors import BadInput, Exit, as_typed, listed
from bench.records import DAMAGE, Status, Verdict
from bench.report.collect import collected
from bench.report.formats import one_line
from bench.report.runs import ROUNDING_ONLY, SPEED_ONLY, Launches, Run, by_config, grouped, varying

_FIRST_LOSS_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Pair:
    a: Launches
    b: Launches

    def sameness(self) -> tuple[bool, str]:
        sides = {"A": self.a, "B": self.b}
        for name, side in sides.items():
            if found := next((run.record.finding for run in side.runs if run.record.finding), None):
                return False, f"no: {name} is different: {found.message}"
        runs = [*self.a.runs, *self.b.runs]
        if len(hashes := {run.record.weights_sha256 for run in runs}) == 1 and None not in hashes:
            return True, "yes, in every bit"
        if keys := varying([_mathematics(run) for run in runs]):
            return False, f"no: they differ in {listed(key.removesuffix('.name') for key in keys)}"
        if any(run.record.verdict == Verdict.UNCHECKED for run in runs):
            return False, "unknown: the weights differ, and a run is unchecked"
        if not _begin_alike(self.a.first, self.b.first):
            return False, "no: each follows its own reference, but their first losses differ"
        if lossy := [
            name for name, side in sides.items() if side.first.record.verdict == Verdict.APPROXIMATE
        ]:
            return True, f"approximately: {listed(lossy)} is lossy by declaration"
        return True, "yes, apart from rounding: the weights differ, but each step follows the same reference"

    def speed(self, confidence: float = CONFIDENCE) -> Estimate | None:
        """B's over A's."""
        a, b = (side.figures("samples_per_second") for side in (self.a, self.b))
        return unpaired_ratio(b, a, confidence) if a and b else None


def is_regression(speed: Estimate, threshold: float) -> bool:
    return speed.high < 1 - threshold


def compare(a: Path, b: Path, threshold: float | None) -> Exit:
    with collected([a]) as left, collected([b]) as right:
        troubles, sides = [], []
        for name, found in (("A", left), ("B", right)):
            troubles += [f"{name}: {folder}: {why}" for folder, why in found.unreadable.items()]
            unfinished = (
                run for run in found.runs if run.record.status != Status.OK and not run.record.finding
            )
            troubles += [
                f"{name}: {found.names[run.folder]} is left out: {run.record.status}." for run in unfinished
            ]
            sides.append(
                by_config([run for run in found.runs if run.record.status == Status.OK or run.record.finding])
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
        if any(run.record.finding for run in (*left.runs, *right.runs)):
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
        raise BadInput(
            f"With so few timed launches the gate could never fail. Use repeats={_enough(confidence)} or "
            f"more."
        )
    slower = sum(is_regression(speed, threshold) for speed in speeds)
    print(
        f"\nThe gate {'fails' if slower else 'passes'}: B is detectably over {100 * threshold:g}% slower in "
        f"{slower} of {len(pairs)}."
    )
    return Exit.CLAIM_FAILED if slower else Exit.DONE


def _enough(confidence: float) -> int:
    return next(n for n in range(2, 100) if 2 / math.comb(2 * n, n) <= 1 - confidence)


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
    yield f"speed        {_speed(pair, confidence)}"
    for name, side in (("A", pair.a), ("B", pair.b)):
        if side.obstacle and side.obstacle not in ("different", "not timed"):
            yield f"caution      {name}: {side.obstacle}"
    for title, sides in (("config", [a.work, b.work]), ("environment", [_environment(a), _environment(b)])):
        for key in varying(sides) or [""]:
            values = " in A, ".join(as_typed(side.get(key)) for side in sides)
            yield f"{title:<12} " + (f"{key.removesuffix('.name')}: {values} in B" if key else "the same")


def _speed(pair: Pair, confidence: float) -> str:
    if any(run.record.finding for run in (*pair.a.runs, *pair.b.runs)):
        return "not compared, since a run is different"
    if (speed := pair.speed(confidence)) is None:
        return "not compared, since a side has no timed steps"
    origins = " against ".join(dict.fromkeys(side.first.origin for side in (pair.a, pair.b)))
    basis = f"{len(pair.a.timed)} and {len(pair.b.timed)} launches, {origins}"
    if speed.confidence < confidence:
        repeats = max(6, _enough(confidence))
        return f"no detectable difference: too few launches to tell. Use repeats={repeats} ({basis})"
    said = (
        "no detectable difference" if speed.low <= 1 <= speed.high else f"{'AB'[speed.median > 1]} is faster"
    )
    return f"{said}: B runs {speed:.3f} times as fast as A ({speed.confidence:.0%} interval, {basis})"


def _mathematics(run: Run) -> Fields:
    others, config = {*ROUNDING_ONLY, *SPEED_ONLY, "gpus", "device", "steps", "epochs"}, run.config
    own = {
        k: v
        for k, v in (run.work | run.inputs).items()
        if k not in others and k.partition(".")[0] not in others
    }
    by_rank = config.sampler != "seeded" or config.same_masks
    return own | {
        "global_batch": config.samples_per_step,
        "steps": run.record.steps,
        "ranks": by_rank and run.record.world_size,
        "decisions": [vars(decision) for decision in run.record.decisions],
    }


def _begin_alike(a: Run, b: Run) -> bool:
    """Another device or torch may draw other weights or masks from the same seed."""
    with suppress(*DAMAGE):
        return math.isclose(a.steps["loss"].iloc[0], b.steps["loss"].iloc[0], rel_tol=_FIRST_LOSS_TOLERANCE)
    return True


def _environment(run: Run) -> Fields:
    found: Fields = {}
    for name, value in run.record.environment.items():
        found |= (
            {f"{name}.{key}": own for key, own in value.items()} if isinstance(value, dict) else {name: value}
        )
    return found
