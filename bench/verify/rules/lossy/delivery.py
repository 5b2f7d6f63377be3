"""A lossy method must let the gradients move the weights, through the optimizer or by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bench.errors import plural
from bench.records import Cause
from bench.verify.ledger import Doubt, Note, Observation, Stage, Violation
from bench.verify.rules.lossy.sketches import LEAST_STEPS, RARER, StepSketches


@dataclass
class DeliveryState:
    """What the rule has seen so far. Checkpoints store its fields, so their names must stay."""

    # By tensor: whether it ever had a gradient, and whether anything was ever delivered or written to it.
    wanted: list[bool]
    fed: list[bool]
    starved: int = 0  # the steps with a gradient since the last that delivered anything
    # Of the last meeting, which is a step that leaves all ranks equal.
    weights_at_meeting: list[float] = field(default_factory=list)
    starved_at_meeting: int = 0
    steps_since_meeting: int = 0
    was_undone: bool = False  # it went back to the weights of the one before


class Delivery:
    """Counts the steps whose gradients came to nothing."""

    def __init__(self, names: Sequence[str], total_steps: int) -> None:
        self._names = names
        self._total_steps = total_steps
        self.state = DeliveryState(wanted=[False] * len(names), fed=[False] * len(names))

    def add(self, step: StepSketches) -> None:
        state = self.state
        begun, found, plain, left = step.weights
        written = step.by_tensor(np.square(found - begun + left - plain))
        wanted = np.any([evidence.sums.local_norms for evidence in step.ranks], axis=0)
        delivered = np.any([evidence.sums.delivered for evidence in step.ranks], axis=0)
        state.wanted = (wanted | state.wanted).tolist()
        state.fed = (delivered | (written > step.rounding) | state.fed).tolist()

        has_written, has_gradient = bool(written.sum() > step.rounding), bool(wanted.any())
        state.starved = 0 if has_written or delivered.any() else state.starved + has_gradient
        state.steps_since_meeting += has_gradient
        state.weights_at_meeting = state.weights_at_meeting or begun[0].tolist()
        if not step.offsets[-1].any():
            state.was_undone = has_written and left[0].tolist() == state.weights_at_meeting
            if state.was_undone:
                state.starved = state.starved_at_meeting + state.steps_since_meeting
            state.weights_at_meeting = left[0].tolist()
            state.starved_at_meeting, state.steps_since_meeting = state.starved, 0

    def conclude(self, step: int) -> Iterator[Observation]:
        """Judge the run that ended with that step."""
        starved = max(self.state.starved, self.state.starved_at_meeting if self.state.was_undone else 0)
        if 2 * starved > self._total_steps:
            seen = (
                f"the backend had delivered nothing of the ranks' gradients in {plural(starved, 'step')}: "
                "the weights did not learn from them."
            )
            remedy = f"Look at what it leaves in each parameter's grad, and at its own updates. {RARER}"
            found = Violation(Stage.EXCHANGE, Cause.CORRUPT_GRADIENT, step, 0, None, seen, remedy)
            yield found if starved >= LEAST_STEPS else found.as_doubt("Use more steps.")
            return
        # A method that picks among all elements may leave out a few small tensors for long.
        states = zip(self._names, self.state.wanted, self.state.fed, strict=True)
        unfed = [name for name, is_wanted, is_fed in states if is_wanted and not is_fed]
        if unfed:
            text = (
                f"The method never delivered anything to {plural(len(unfed), 'tensor')}, such as {unfed[0]}."
            )
            is_most = 2 * len(unfed) >= sum(self.state.wanted)
            yield Doubt(f"{text} If it would later, use more steps.") if is_most else Note(text)
