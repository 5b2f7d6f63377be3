"""Whether a factor between the mean gradient and the delivered one is a mistake.

Clipping gives a factor below 1 that changes from step to step. A wrong divisor gives one that all tensors
share, from the first step on. Any other factor may be meant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from bench.verify.evidence import Evidence, Fit, Loss
from bench.verify.observations import Doubt, Note

_STEPS_THAT_MAKE_A_CONSTANT = 3
_PRECISE = 1e-4
# A larger divisor is more likely a count of tokens than a wrong number of ranks.
_LARGEST_WRONG_WORLD = 16
_SHRUNK = "Gradients were shrunk after the exchange, as clipping does. That was taken as intended."
_FAINT = "The gradients were changed by too little to tell from their rounding."
_SUMMED = "The gradients are summed. The loss must make up for that, and {} may."
_SUMMED_BY_COUNT = _SUMMED.format("its division by a count that all ranks share")
_SUMMED_UNSEEN = "The gradients are summed. That is right only if each rank's loss is its share of the whole."


def _is(value: float, *candidates: float, precision: float = 1e-6) -> bool:
    return any(math.isclose(value, candidate, rel_tol=precision) for candidate in candidates)


def _is_whole(value: float, precision: float = 1e-6) -> bool:
    return _is(value, round(value), precision=precision)


@dataclass(frozen=True)
class StepLosses:
    passes: int  # backward passes on the busiest rank
    samples: int  # of all ranks: the length of each forward pass's first input
    elements_by_rank: list[int]  # of that input
    losses: list[Loss]  # the last of each rank that had one, and the busiest rank's first

    @classmethod
    def of(cls, ranks: Sequence[Evidence]) -> Self:
        """At least one of them had a backward pass."""
        active = sorted((evidence for evidence in ranks if evidence.passes), key=lambda e: -e.passes)
        return cls(
            passes=active[0].passes,
            samples=sum(evidence.input_samples for evidence in ranks),
            elements_by_rank=[evidence.input_elements for evidence in ranks],
            losses=[evidence.loss for evidence in active],
        )

    @property
    def ranks(self) -> int:
        return len(self.elements_by_rank)

    @property
    def elements(self) -> int:
        return sum(self.elements_by_rank)

    @property
    def loss(self) -> Loss:
        return self.losses[0]

    @cached_property
    def divisors(self) -> list[float]:
        """What the loss was divided by, apart from the passes."""
        found = [1 / constant for constant in self.loss.by_script if 0 < constant < 1]
        for whole, rest in ((self.passes, []), (self.passes * self.ranks, [float(self.ranks)])):
            if self.passes > 1 and (at := [n for n, divisor in enumerate(found) if _is(divisor, whole)]):
                return found[: at[0]] + rest + found[at[0] + 1 :]
        return found

    @cached_property
    def harmless(self) -> list[float]:
        """What a correct script may multiply the mean by."""
        constants = self.loss.by_script
        is_divided = any(_is(1 / constant, self.passes, self.passes * self.ranks) for constant in constants)
        undone = [1.0, *(1 / constant for constant in constants if constant > 1)]
        counts = [self.ranks / max(1, count) for count in (self.samples, self.elements)]
        return undone + counts + [factor / self.passes for factor in undone if not is_divided]


@dataclass
class ScaleRule:
    # Each note, with whether it is a doubt. A later step may change that.
    _notes: dict[str, bool] = field(default_factory=dict)
    # For each tensor: its factor, and in how many checked steps running.
    _before: dict[str, tuple[float, int]] = field(default_factory=dict)
    # For each size of input: what all ranks divided their loss by, on each step with a sum.
    _shared_divisors: dict[int | None, list[tuple[float, ...]]] = field(default_factory=dict)
    _was_right: bool = False
    _has_doubted: bool = False

    def first_wrong(self, fits: Sequence[Fit], step: StepLosses) -> tuple[str, float] | None:
        """A tensor and its factor."""
        before, self._before = self._before, {}
        changed = [fit for fit in fits if fit.precision]
        if changed and all(math.isinf(fit.precision) for fit in changed):
            self._notes[_FAINT] = True
        clear = [
            (tensor, factor * step.loss.by_scaler if precision else 1, precision)
            for tensor, factor, precision in fits
            if factor is not None and math.isfinite(precision)
        ]
        odd = [fit for fit in clear if not _is(fit[1], *step.harmless, precision=fit[2])]
        if not odd:
            self._was_right |= bool(clear)
            return None
        first, shared, exactness = min(odd, key=lambda fit: fit[2])
        is_suspect = not self._was_right and all(
            _is(factor, shared, precision=precision + exactness) for _, factor, precision in clear
        )
        if is_suspect and not shared:
            return odd[0][:2]
        if is_suspect and 1 + exactness < shared <= step.ranks * (1 + exactness):
            is_sum = _is(shared, step.ranks, step.ranks / step.passes, precision=exactness)
            if self._loss_rules_out_a_sum(step):
                if is_sum:
                    return odd[0][0], shared
                self._doubt(first, shared)
            elif not is_sum:
                self._notes[_SHRUNK] = False
            return None
        for tensor, factor, precision in odd:
            if not 0 < factor < 1:
                self._doubt(tensor, factor)
                continue
            last, count = before.get(tensor, (0, 0))
            count = count + 1 if _is(factor, last, precision=precision) else 1
            self._before[tensor] = factor, count
            is_precise, divisor = precision < _PRECISE, step.ranks / factor
            is_twice = is_precise and _is(divisor, step.ranks**2, precision=precision)
            is_whole = _is_whole(divisor, precision)
            is_small = divisor <= max(_LARGEST_WRONG_WORLD, step.ranks**2) + 0.5
            if not is_twice and (count < _STEPS_THAT_MAKE_A_CONSTANT or not (is_precise or is_whole)):
                self._notes[_SHRUNK] = False
            elif is_suspect and step.loss.is_mean and is_whole and is_small:
                return tensor, factor
            else:
                self._doubt(tensor, factor)
        return None

    def close(self) -> list[Doubt | Note]:
        return [Doubt(text) if is_doubt else Note(text) for text, is_doubt in self._notes.items()]

    def _doubt(self, tensor: str, factor: float) -> None:
        if not self._has_doubted:
            text = f"The gradient of {tensor} is {factor:z.4g} times the mean. See that you mean that."
            self._notes[text] = self._has_doubted = True

    def _loss_rules_out_a_sum(self, step: StepLosses) -> bool:
        """Whether each rank's loss is known to be a mean over its own batch. If not, notes what it may be."""
        loss, divisors = step.loss, step.divisors
        weights = [math.prod(other.by_script) for other in step.losses]
        is_shared = all(other.by_script == loss.by_script for other in step.losses)
        if known := [d for d in divisors if _is(d, step.ranks)] or [
            d for d in divisors if is_shared and _is(d, step.samples, step.elements)
        ]:
            self._notes[_SUMMED.format(f"its division by {known[0]:g}")] = False
        elif loss.is_mean and step.passes == 1 and _is(sum(weights), 1):
            self._notes[_SUMMED.format("its weights, which add up to 1 over the ranks,")] = False
        elif divisors and is_shared:
            return self._is_one_ranks_divisor(step)
        # A loss that is the same on all ranks is the whole batch's, as when features are gathered.
        elif len({other.value for other in step.losses}) > 1 and _ends_in_a_local_mean(step):
            return True
        else:
            self._notes[_SUMMED_UNSEEN] = True
        return False

    def _is_one_ranks_divisor(self, step: StepLosses) -> bool:
        """A count that changes with the data, and yet is equal on all ranks, was added up over them."""
        size = step.elements if len(set(step.elements_by_rank)) == 1 else None
        (history := self._shared_divisors.setdefault(size, [])).append(tuple(step.divisors))
        follows_the_data = any(len(set(divisors)) > 1 for divisors in self._shared_divisors.values())
        is_count = not step.loss.is_mean and any(map(_is_whole, step.divisors))
        self._notes[_SUMMED_BY_COUNT] = not (follows_the_data and is_count)
        is_local = all(
            _is(divisor * step.ranks, step.samples, step.elements)
            or (step.loss.is_mean and not _is_whole(divisor / step.ranks))
            for divisor in step.divisors
        )
        if is_wrong := is_local and not follows_the_data and len(history) >= _STEPS_THAT_MAKE_A_CONSTANT:
            del self._notes[_SUMMED_BY_COUNT]
        return is_wrong


def _ends_in_a_local_mean(step: StepLosses) -> bool:
    """It is a mean, or a total divided by a count that differs between the ranks."""
    if not step.divisors:
        return step.loss.is_mean and all(loss.by_script == step.loss.by_script for loss in step.losses)
    counts = [[1 / constant for constant in loss.by_script if 0 < constant < 1] for loss in step.losses]
    are_whole = all(_is_whole(count) for some in counts for count in some)
    return not step.loss.is_mean and are_whole and any(some != counts[0] for some in counts)
