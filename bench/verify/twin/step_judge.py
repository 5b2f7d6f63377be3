"""Holds each step of a checked script's ranks against their twin's: its gradient, buffers and update."""

import math
from dataclasses import replace

from bench.errors import plural
from bench.records import Cause
from bench.verify.causes import twin as causes
from bench.verify.causes import unfitted
from bench.verify.evidence.twin import FLOAT32_ROUNDOFF, TwinStep
from bench.verify.ledger import Doubt, Note, Stage, Violation
from bench.verify.rules import parameters
from bench.verify.rules import twin as rules
from bench.verify.rules.hyperparameters import OtherHyperparameters
from bench.verify.twin import checklist as items
from bench.verify.twin import in_step
from bench.verify.twin.blind_spots import BlindSpots
from bench.verify.twin.findings import ScriptLedger

# A smaller error may come of rounding even where it has a mistake's form, so it needs the control's bound.
_LEAST_PLAIN_ERROR = 0.01
_WIDEST_BOUND = 0.3
_ALL_ROUNDING = "rounding alone changes the gradient by more than a tenth."
_SKIPPED = "the gradient scaler skipped them."


class NeedsControl(Exception):
    """A difference cannot be told from rounding without a control, so the script must be launched again."""


class StepJudge:
    """Tells the ledger and the checklist how each step compares with one process's."""

    def __init__(self, ledger: ScriptLedger, checklist: items.Checklist) -> None:
        self.blind_spots = BlindSpots()
        self.is_lossy = False
        self._ledger = ledger
        self._checklist = checklist
        self._between_updates = rules.BetweenUpdates()
        self._hyperparameters = OtherHyperparameters()

    def judge(self, step: TwinStep, ranks_agree: bool) -> None:
        """Judge one step. If the ranks' gradients do not agree, that explains why they are not the twin's."""
        ledger, checklist, twin = self._ledger, self._checklist, step.twin
        ledger.add(*parameters.same_parameters(step))
        if twin.batch_norm:
            ledger.add(rules.batch_norm_note(*twin.batch_norm))
        self._hyperparameters.add(step)
        self.blind_spots.add(step)
        if ranks_agree:
            ledger.add(*self._between_updates(step))
        reason = _why_not_comparable(step) or in_step.why_not_comparable(step)
        if reason:
            checklist.left_out[reason] += 1
            return
        checklist.add_comparison(step)
        if not ranks_agree:
            return
        self._judge_buffers(step)
        ledger.add(*parameters.same_groups(step))
        if step.ranks[0].exchanges_in_step:
            self._judge_exchange_in_step(step)
            return
        self._judge_gradient(step)
        if rules.can_compare_updates(step):
            checklist.checked.add(items.UPDATES)
            self._confirm("update", step, rules.same_update(step))

    def conclude(self, steps: int) -> None:
        """Add the notes that sum up all the steps."""
        ledger, checklist = self._ledger, self._checklist
        if not ledger.has_found(Cause.LEARNING_RATE):
            ledger.add(*self._hyperparameters.notes())
        if self.blind_spots.has_short_types:  # the launch in float32 will compare those steps
            checklist.left_out.pop(_ALL_ROUNDING, None)
            skipped = checklist.left_out.pop(_SKIPPED, 0)
            if skipped:
                seen = f"The gradient scaler skipped {skipped} of {plural(steps, 'step')}"
                ledger.add(Note(f"{seen} in 16 bits, as it does until its scale is small enough."))
        if Stage.LOCAL not in ledger.settled_from:
            ledger.add(*checklist.on_steps_left_out(steps))

    def _confirm(self, what: str, step: TwinStep, found: Violation | None) -> None:
        """Pass a step's outcome through the streak of its kind, under the optimizer that has stepped."""
        streak = self._ledger.streak((what, step.ranks[0].optimizer))
        self._ledger.add(*streak.add(found, step.number))

    def _judge_exchange_in_step(self, step: TwinStep) -> None:
        """Judge the update first, since only that shows the ranks' mean gradient to be what they step by."""
        wrong = in_step.same_update(step)
        if wrong and not step.control and self._ledger.is_open(Stage.UPDATE):
            raise NeedsControl
        self._ledger.add(in_step.NOTE)
        self._checklist.checked.add(items.UPDATES)
        self._confirm("update", step, wrong)
        if not wrong:
            self._judge_gradient(step)

    def _judge_buffers(self, step: TwinStep) -> None:
        if not step.twin.buffers:
            return
        found = rules.same_buffers(step)
        if found and step.twin.passes > step.ranks[0].passes:
            excused = found.as_doubt("But the twin makes more passes, so it may update it more often.")
            self._ledger.add(Note(excused.message, found.cause))
        elif found and step.twin.uncertain:
            self._ledger.add(found.as_doubt(f"But {step.twin.uncertain[0]}."))
        else:
            self._checklist.checked.add(items.BUFFERS)
            self._confirm("buffers", step, found)

    def _judge_gradient(self, step: TwinStep) -> None:
        ledger, first = self._ledger, step.ranks[0]
        if first.compression:
            self.is_lossy = True
            ledger.add(Note(f"{first.compression} is lossy by design."))
        found: dict[str, Violation | None] = {"scale": None, "gradient": None}
        if not step.beyond_bounds:
            ledger.add(*causes.hidden_by_clipping(step))
        elif ledger.is_open(Stage.LOCAL) and not self._is_settled_at_once(step):
            scale = causes.rough_scale(step)
            rest = unfitted.describe(step, scale.figures["factor"] if scale else 1)
            found = {"scale": scale, "gradient": unfitted.untrained_apart(step) or rest}
        decided = []
        for kind, violation in found.items():
            # Keep a streak open after a large float32 error, since a periodic loss term may recur. In float32
            # the control is disturbed far more than the twin, so a large error that it lacks is no chance.
            streak = ledger.streak((kind, first.optimizer))
            was_plain = streak.first is not None and streak.first.figures["error"] > _LEAST_PLAIN_ERROR
            if violation or not (was_plain and first.roundoff <= FLOAT32_ROUNDOFF):
                decided += streak.add(violation, step.number)
        ledger.add(*decided)

    def _is_settled_at_once(self, step: TwinStep) -> bool:
        """Tell the ledger what a wrong gradient shows by itself. Return False if it needs a streak."""
        ledger = self._ledger
        explanations = causes.explain(step)
        is_plain = step.comparison(step.beyond_bounds[0]).error > _LEAST_PLAIN_ERROR
        hook = step.ranks[0].compression
        untrained = unfitted.untrained_apart(step)
        if step.twin.other_draw and any(isinstance(found, Doubt) for found in explanations):
            # Of many steps, one would have the form of a mistake by chance.
            ledger.add(*(replace(f, waives=(Stage.LOCAL,)) for f in explanations if isinstance(f, Doubt)))
        elif explanations and (is_plain or step.control):
            ledger.add(*explanations)
        elif untrained and self._is_known(untrained.cause):
            return True  # the gradient only follows that tensor
        elif hook:
            seen = "The gradient is further from one process's than rounding explains"
            ledger.add(Doubt(f"{seen}, and {hook} may hide why.", Stage.LOCAL))
        elif step.twin.uncertain and not explanations:
            ledger.add(causes.inconclusive(step))
        elif not step.control:
            raise NeedsControl
        else:
            return False
        return True

    def _is_known(self, cause: Cause) -> bool:
        """Return whether a cause has been found, or is about to be by the streak of the buffers."""
        return self._ledger.has_found(cause) or self._ledger.is_holding(cause, Stage.BUFFERS)


def _why_not_comparable(step: TwinStep) -> str | None:
    if step.twin.was_skipped or any(update.was_skipped for update in step.ranks):
        return _SKIPPED
    if step.weights_apart.difference(step.ranks[0].evidence.may_differ):  # an expected cause may do that
        return "the ranks' weights were apart, and the twin has only rank 0's."
    if not math.isfinite(step.error + step.norm + step.bound):
        return "the gradient was not finite."
    if not (step.norm or step.error):
        return "the gradient is zero, so the model is not learning. Look at the loss."
    if step.bound > _WIDEST_BOUND * step.norm > 0:
        return _ALL_ROUNDING
    return None
