"""Notes on the settings of the optimizer in which a checked script's ranks differ from its twin.

None is a finding. People scale a rate with the number of ranks on purpose. And the twin runs the script's own
schedule, which may count batches of one rank's size, and is then no measure for the ranks'.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from bench.verify.evidence.twin import TwinStep
from bench.verify.ledger import Note

_SAME = 1e-6


class _Setting(NamedTuple):
    """One group's value of a setting in one step."""

    step: int
    theirs: float
    own: float  # the twin's
    is_hurried: bool  # the ranks' scheduler has advanced once for each rank where the twin's did once


class OtherHyperparameters:
    """Collects the settings of all steps, and gives one note for each that differs."""

    def __init__(self) -> None:
        self._settings: dict[str, list[_Setting]] = defaultdict(list)
        self._world_size = 0
        self._length_read_at: str | None = None

    def add(self, step: TwinStep) -> None:
        first, twin = step.ranks[0], step.twin
        self._world_size = len(step.ranks)
        self._length_read_at = first.habits.length_read_at
        is_hurried = first.habits.schedule_steps == self._world_size * twin.habits.schedule_steps > 0
        for of_ranks, of_twin in zip(first.hyperparameters, twin.hyperparameters, strict=False):
            for name, theirs in of_ranks.items():
                own = of_twin.get(name)
                if isinstance(theirs, float) and isinstance(own, float):
                    self._settings[name].append(_Setting(step.number, theirs, own, is_hurried))

    def notes(self) -> Iterator[Note]:
        """Yield a note with the largest difference of each setting."""
        differing = {name: seen for name, seen in self._settings.items() if any(map(_differs, seen))}
        for name, seen in differing.items():
            if "lr" in differing and name != "lr" and "lr" in name.split("_"):  # such as `initial_lr`
                continue
            worst = max(seen, key=lambda setting: abs(setting.theirs - setting.own))
            subject = "The learning rate" if name == "lr" else f"The optimizer's {name}"
            ratio = f", {worst.theirs / worst.own:.3g} times as much," if worst.own else ""
            text = (
                f"{subject} is not one process's: at step {worst.step} the ranks have {worst.theirs:.4g}"
                f"{ratio} and it has {worst.own:.4g}. {self._why(seen) if name == 'lr' else ''}"
            )
            yield Note(text.rstrip())

    def _why(self, rates: list[_Setting]) -> str:
        """Say what the evidence shows of the reason for other rates."""
        size = self._world_size
        scalings = {size: "the number of ranks", math.sqrt(size): "the root of the number of ranks"}
        is_hurried = any(rate.is_hurried for rate in rates)
        # A linear warm-up that runs N times as fast looks the same, but only until it ends.
        for factor, words in scalings.items():
            is_scaled = all(math.isclose(rate.theirs, factor * rate.own, rel_tol=1e-4) for rate in rates)
            if is_scaled and not (is_hurried and len({rate.own for rate in rates}) > 1):
                return f"The script scales it by {words}, as is usual for a larger batch."
        if not is_hurried:
            return "That may be meant, as when a schedule is counted in samples or epochs."
        fact = (
            f"Its scheduler advances {size} times for each update, as one that Accelerate has prepared does."
        )
        if self._length_read_at:
            return (
                f"{fact} That is right for a schedule from the loader's length, which the script reads at "
                f"{self._length_read_at}. One that is counted in updates would end {size} times too soon."
            )
        return f"{fact} If its lengths are meant as numbers of updates, multiply them by the number of ranks."


def _differs(setting: _Setting) -> bool:
    return abs(setting.theirs - setting.own) > _SAME * abs(setting.own)
