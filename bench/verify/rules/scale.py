"""Whether a factor between the mean gradient and the one that a watched script delivers is a mistake.

Clipping gives a factor below 1 that changes from step to step. A wrong divisor gives one that all tensors
share, from the first step on. A sum in place of the mean is right if the loss makes up for it, so the
constants with which the loss ends are read too. Any other factor may be meant, and is only doubted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from bench.verify.evidence import FactorFit, Loss, WatchEvidence
from bench.verify.ledger import Doubt, Note

_STEPS_THAT_MAKE_A_CONSTANT = 3
_PRECISE = 1e-4
# A larger divisor is more likely a count of tokens than a wrong number of ranks.
_LARGEST_WRONG_WORLD = 16
_SHRUNK = "Gradients were shrunk after the exchange, as clipping does. That was taken as intended."
_FAINT = "The gradients were changed by too little to tell from their rounding."
_SUMMED = "The gradients are summed. The loss must make up for that, and {} may."
_SUMMED_BY_COUNT = _SUMMED.format("its division by a count that all ranks share")
_SUMMED_UNSEEN = "The gradients are summed. That is right only if each rank's loss is its share of the whole."


class StepLosses:
    """How the ranks made their losses in one step. At least one rank must have had a backward pass."""

    def __init__(self, ranks: Sequence[WatchEvidence]) -> None:
        active = sorted((evidence for evidence in ranks if evidence.passes), key=lambda e: -e.passes)
        self.ranks = len(ranks)
        self.losses = [evidence.loss for evidence in active]
        # The busiest rank speaks for the step.
        self.loss = active[0].loss
        self.passes = active[0].passes
        self.is_shared = all(loss.by_script == self.loss.by_script for loss in self.losses)
        # The length and the size of each forward pass's first input, added up over the ranks.
        self.samples = sum(evidence.input_samples for evidence in ranks)
        self.elements = sum(evidence.input_elements for evidence in ranks)
        self.has_equal_inputs = len({evidence.input_elements for evidence in ranks}) == 1

    def divisors(self) -> list[float]:
        """Return what the loss was divided by, apart from the number of passes."""
        found = _divisors(self.loss)
        for whole, rest in ((self.passes, []), (self.passes * self.ranks, [float(self.ranks)])):
            for place, divisor in enumerate(found):
                if self.passes > 1 and _is(divisor, whole):
                    return found[:place] + rest + found[place + 1 :]
        return found

    def harmless_factors(self) -> list[float]:
        """Return what a correct script may multiply the mean by."""
        constants = self.loss.by_script
        is_divided = any(_is(1 / constant, self.passes, self.passes * self.ranks) for constant in constants)
        undone = [1.0, *(1 / constant for constant in constants if constant > 1)]
        counts = [self.ranks / max(1, count) for count in (self.samples, self.elements)]
        return undone + counts + [factor / self.passes for factor in undone if not is_divided]

    def end_in_local_means(self) -> bool:
        """Return whether each loss is a mean, or a total divided by a count that differs between ranks."""
        if not self.divisors():
            return self.loss.is_mean and self.is_shared
        counts = list(map(_divisors, self.losses))
        are_whole = all(_is_whole(count) for some in counts for count in some)
        return not self.loss.is_mean and are_whole and any(some != counts[0] for some in counts)


@dataclass
class ScaleRule:
    """Judges the factors on one optimizer's gradients, over its checked steps."""

    # Each note, with whether it is a doubt. A later step may change that.
    _notes: dict[str, bool] = field(default_factory=dict)
    # For each shrunk tensor: its factor, and in how many checked steps running it has had that.
    _shrunk: dict[str, tuple[float, int]] = field(default_factory=dict)
    # For each size of input: what all ranks divided their loss by, on each step with a sum.
    _shared_divisors: dict[int | None, list[tuple[float, ...]]] = field(default_factory=dict)
    _was_right: bool = False
    _has_doubted: bool = False

    def first_wrong(self, fits: Sequence[FactorFit], step: StepLosses) -> tuple[str, float] | None:
        """Return a tensor and its factor, if only a mistake explains that. It is 0 for a lost gradient."""
        shrunk_before, self._shrunk = self._shrunk, {}
        changed = [fit for fit in fits if fit.precision]
        if changed and all(math.isinf(fit.precision) for fit in changed):
            self._notes[_FAINT] = True
        clear = [
            (tensor, factor * step.loss.by_scaler if precision else 1, precision)
            for tensor, factor, precision in fits
            if factor is not None and math.isfinite(precision)
        ]
        harmless = step.harmless_factors()
        odd = [fit for fit in clear if not _is(fit[1], *harmless, precision=fit[2])]
        if not odd:
            self._was_right |= bool(clear)
            return None

        # A mistake gives all tensors one factor, and never the right one.
        sharpest, shared, exactness = min(odd, key=lambda fit: fit[2])
        is_suspect = not self._was_right and all(
            _is(factor, shared, precision=precision + exactness) for _, factor, precision in clear
        )
        if is_suspect and not shared:
            return odd[0][:2]
        if is_suspect and 1 + exactness < shared <= step.ranks * (1 + exactness):  # a sum, perhaps clipped
            is_sum = _is(shared, step.ranks, step.ranks / step.passes, precision=exactness)
            if self._loss_rules_out_a_sum(step):
                if is_sum:
                    return odd[0][0], shared
                self._doubt(sharpest, shared)
            elif not is_sum:
                self._notes[_SHRUNK] = False
            return None

        for tensor, factor, precision in odd:
            if not 0 < factor < 1:
                self._doubt(tensor, factor)
                continue
            last, count = shrunk_before.get(tensor, (0, 0))
            count = count + 1 if _is(factor, last, precision=precision) else 1
            self._shrunk[tensor] = factor, count
            divisor = step.ranks / factor  # of the sum over the ranks
            is_precise = precision < _PRECISE
            is_whole = _is_whole(divisor, precision)
            is_divided_twice = is_precise and _is(divisor, step.ranks**2, precision=precision)
            is_constant = count >= _STEPS_THAT_MAKE_A_CONSTANT and (is_precise or is_whole)
            is_a_world_size = is_whole and divisor <= max(_LARGEST_WRONG_WORLD, step.ranks**2) + 0.5
            if not (is_divided_twice or is_constant):
                self._notes[_SHRUNK] = False
            elif is_suspect and step.loss.is_mean and is_a_world_size:
                return tensor, factor
            else:
                self._doubt(tensor, factor)
        return None

    def close(self) -> list[Doubt | Note]:
        """Return the doubts and notes that no later step has settled."""
        return [Doubt(text) if is_doubt else Note(text) for text, is_doubt in self._notes.items()]

    def _doubt(self, tensor: str, factor: float) -> None:
        if not self._has_doubted:
            text = f"The gradient of {tensor} is {factor:z.4g} times the mean. See that you mean that."
            self._notes[text] = self._has_doubted = True

    def _loss_rules_out_a_sum(self, step: StepLosses) -> bool:
        """Return whether each rank's loss is surely its own batch's mean. If not, note what it may be."""
        divisors = step.divisors()
        known = [d for d in divisors if _is(d, step.ranks)]
        known += [d for d in divisors if step.is_shared and _is(d, step.samples, step.elements)]
        weights = sum(math.prod(loss.by_script) for loss in step.losses)
        if known:
            self._notes[_SUMMED.format(f"its division by {known[0]:g}")] = False
        elif step.loss.is_mean and step.passes == 1 and _is(weights, 1):
            self._notes[_SUMMED.format("its weights, which add up to 1 over the ranks,")] = False
        elif divisors and step.is_shared:
            return self._is_one_ranks_divisor(step)
        # A loss that is the same on all ranks is the whole batch's, as when features are gathered.
        elif len({loss.value for loss in step.losses}) > 1 and step.end_in_local_means():
            return True
        else:
            self._notes[_SUMMED_UNSEEN] = True
        return False

    def _is_one_ranks_divisor(self, step: StepLosses) -> bool:
        """Return whether a divisor that all ranks share is known to count only one rank's batch.

        A count that changes with the data, and yet is equal on all ranks, was added up over them.
        """
        divisors = step.divisors()
        history = self._shared_divisors.setdefault(step.elements if step.has_equal_inputs else None, [])
        history.append(tuple(divisors))
        follows_the_data = any(len(set(of_size)) > 1 for of_size in self._shared_divisors.values())
        is_local = all(
            _is(divisor * step.ranks, step.samples, step.elements)
            or (step.loss.is_mean and not _is_whole(divisor / step.ranks))
            for divisor in divisors
        )
        if is_local and not follows_the_data and len(history) >= _STEPS_THAT_MAKE_A_CONSTANT:
            self._notes.pop(_SUMMED_BY_COUNT, None)
            return True
        is_count = not step.loss.is_mean and any(map(_is_whole, divisors))
        self._notes[_SUMMED_BY_COUNT] = not (follows_the_data and is_count)
        return False


def _divisors(loss: Loss) -> list[float]:
    return [1 / constant for constant in loss.by_script if 0 < constant < 1]


def _is(value: float, *candidates: float, precision: float = 1e-6) -> bool:
    return any(math.isclose(value, candidate, rel_tol=precision) for candidate in candidates)


def _is_whole(value: float, precision: float = 1e-6) -> bool:
    return _is(value, round(value), precision=precision)
