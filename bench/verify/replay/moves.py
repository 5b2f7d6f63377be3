"""Follows the weights of ranks that may drift apart, and tells the optimizer's moves from the backend's."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from bench.parallel.engine import Engine, OuterUpdate
from bench.verify.evidence import Moves, RunEvidence
from bench.verify.replay.definitions import OuterReplay
from bench.verify.replay.digests import start_hashes
from bench.verify.replay.update import UpdateReplay
from bench.verify.sketch import Vector, sketch


class MoveProbe:
    """Sketches this rank's weights around each update, off the clock. All ranks call its methods together.

    Under local SGD it also has each outer update checked.
    """

    def __init__(self, engine: Engine, replay: UpdateReplay, outer: OuterUpdate | None) -> None:
        self._engine = engine
        self._names = list(engine.spans.gradients)
        self._outer = OuterReplay(outer, self._weights()) if outer else None
        self.outer_is_due = False  # in the step that is under way
        self._plain: dict[str, Vector] = {}
        self._last = self._sketched()
        self.widths = {name: len(part) for name, part in self._last.items()}
        replay.on_updated = self._see_plain

    def resume(self) -> None:
        """Go on from the weights and the state that a checkpoint has restored."""
        self._last = self._sketched()
        if self._outer:
            assert self._engine.method
            self._outer.resume(self._engine.method, self._weights())

    def before_update(self, step: int) -> None:
        """Call it before the update is replayed."""
        self.outer_is_due = bool(self._outer and self._outer.is_due(step))
        self._found = self._sketched()
        self._plain = dict(self._found)

    def after_update(self, evidence: RunEvidence) -> None:
        begun, self._last = self._last, self._sketched()
        evidence.moves = Moves(*map(_joined, (begun, self._found, self._plain, self._last)))
        if self._outer and self.outer_is_due:
            weights = self._weights()
            evidence.violations += self._outer.check(evidence.step, weights, start_hashes(weights)())

    def _see_plain(self, name: str, weight: Tensor) -> None:
        self._plain[name] = sketch(weight)
        if self._outer and self.outer_is_due:
            self._outer.see(name, weight)

    def _weights(self) -> dict[str, Tensor]:
        weights = self._engine.local_parameters()
        return {name: weights[name] for name in self._names}

    def _sketched(self) -> dict[str, Vector]:
        return {name: sketch(w) if w.numel() else np.zeros(1) for name, w in self._weights().items()}


def _joined(sketches: Mapping[str, Vector]) -> bytes:
    return np.concatenate(list(sketches.values())).tobytes()
