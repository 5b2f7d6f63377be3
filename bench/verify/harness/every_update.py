"""Every update of a backend that has the optimizer in its hands, as a user's class has.

It may hook, wrap or replace the optimizer, and do something else on any one step. So each update is repeated
on copies, off the clock. Only hashes are kept, and they are read from a GPU when the evidence is judged.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bench.parallel.engine import Engine
from bench.system.tensors.fingerprints import differing
from bench.verify.digests import PendingHashes, start_named_hashes
from bench.verify.evidence import Evidence, Hashes
from bench.verify.observations import Violation
from bench.verify.replay.update import UpdateReplay, changed_outside_update, wrong_update


class _Update(NamedTuple):
    evidence: Evidence
    state_before: PendingHashes
    expected_weights: PendingHashes
    expected_state: PendingHashes
    weights: PendingHashes
    state: PendingHashes


class EveryUpdate:
    def __init__(self, replay: UpdateReplay, engine: Engine, tests_may_write: bool) -> None:
        """`tests_may_write` says that the model is tested between steps, and may then write to a weight."""
        self._replay, self._engine, self._tests_may_write = replay, engine, tests_may_write
        self._pending: list[_Update] = []
        # The weights and the optimizer's state, as the last update that was read left them.
        self._left: tuple[Hashes, Hashes] | None = None

    def before_update(self) -> None:
        """Collective, once the replay has the step's settings."""
        self._before = self._replay.start_state(), *self._replay.start_expected()

    def after_update(self, evidence: Evidence) -> None:
        weights = start_named_hashes(self._engine.local_parameters())
        self._pending.append(_Update(evidence, *self._before, weights, self._replay.start_state()))

    def complete(self) -> None:
        """Add what was found to each step's evidence, which the probe must have completed."""
        for update in self._pending:
            update.evidence.violations += self._violations(update)
        self._pending = []

    def _violations(self, update: _Update) -> Iterator[Violation]:
        evidence, weights, state = update.evidence, update.weights(), update.state()
        left, self._left = self._left, (weights, state)
        if left:
            for name in [] if self._tests_may_write else differing(left[0], evidence.weights):
                yield changed_outside_update(evidence.step, name, name)
            for name in differing(left[1], update.state_before()):
                yield changed_outside_update(evidence.step, name, f"optimizer state for {name}")
        # A frozen weight must stay as the update found it.
        expected = evidence.weights | evidence.changed_weights | update.expected_weights()
        for name in (*differing(weights, expected), *differing(state, update.expected_state())):
            yield wrong_update(evidence.step, name)
