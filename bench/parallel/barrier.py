"""The barrier between steps, and the decision in which steps to cross it.

A step that keeps the barrier waits for its whole exchange and update. One that crosses it only starts the
exchange, and the next forward pass makes each parameter's update just before using it. Every engine has a
`Barrier`, and a loop that never calls it never crosses. To let its steps overlap, a loop adds:

    for batch in batches:
        engine.barrier.begin_step(needs_update=False)  # True before a test or a checkpoint
        ...  # the passes, finish_gradients() and step(), as ever
        engine.barrier.end_step()
    engine.barrier.finish_updates()

All ranks must make these calls alike, and then all decide alike.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from torch import Tensor

# Step 0 sets the backend up, and step 1 shows how fast the wire is.
FIRST_CROSSING = 2
# But step 1's backward pass may be slow, as when its memory is measured, so step 2 may still show a saving.
LAST_START = 3
_LEAST_SAVING = 0.02


class Crossing(Protocol):
    """What the barrier asks of an engine that can cross it."""

    def plan(self) -> float:
        """Order the exchange by how the last step went, and return the share of a step that crossing saves.

        All ranks call it together, and get the same share.
        """

    def make_late_updates(self) -> None:
        """Make those of the last step's updates that no layer has asked for yet."""


class BarrierListener:
    """Is told what a step does for the step before it. A subclass may time that, or check it."""

    def waiting(self) -> AbstractContextManager[object]:
        """Enclose the wait for a bucket."""
        return nullcontext()

    def updating(self, gradients: Mapping[str, Tensor | None]) -> AbstractContextManager[object]:
        """Enclose the update of the parameters that were delivered these gradients."""
        return nullcontext()

    def all_updated(self) -> None:
        """Note that the last step's update is whole, and that no exchange is under way."""


class Barrier:
    """Measures in the first steps whether crossing pays, and then crosses whenever the loop allows it.

    Without a `crossing` it is always kept. With `always` it is crossed even if that saves nothing.
    """

    def __init__(self, crossing: Crossing | None = None, always: bool = False) -> None:
        self.was_crossed = False  # the step that is under way began before the last one's update was made
        self.is_crossed = False  # it leaves its own update to the next step
        self.steps = 0  # that have crossed, with that one
        self.why_kept: str | None = None  # once it is known that no step will cross
        self.listener = BarrierListener()
        self.has_late_updates = False  # set by the engine, as it leaves a step's update undone
        self._crossing = crossing
        self._always = always
        self._pays = False
        self._step = -1

    @property
    def can_cross(self) -> bool:
        return self._crossing is not None

    def begin_step(self, *, needs_update: bool) -> None:
        """Decide whether the step will cross. It does not if the loop `needs_update` whole at its end."""
        if self._crossing:
            self._step += 1
            self.was_crossed = self.is_crossed
            self.is_crossed = self._pays and not needs_update
            self.steps += self.is_crossed

    def end_step(self) -> None:
        """Learn from the step's timing, if it is among the first. The ranks then exchange their timings."""
        # Once crossing has begun, one more step refines the order of sending.
        last_measured = LAST_START if self._pays else LAST_START - 1
        if self._crossing and FIRST_CROSSING - 1 <= self._step <= last_measured:
            saving = self._crossing.plan()
            self._pays |= self._always or saving >= _LEAST_SAVING
            self.why_kept = None if self._pays else f"crossing would save about {saving:.1%} of a step"

    def finish_updates(self) -> None:
        """Make the updates that are left, if any. The engine itself does so before each backward pass."""
        if self._crossing and self.has_late_updates:
            self.has_late_updates = False
            self._crossing.make_late_updates()
            self.listener.all_updated()
