"""Follows one optimizer from step to step, and says which of its steps are checked."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from bench.verify.watch.closures import Arguments, after_closure
from bench.verify.watch.probe import Hook, ScriptProbe
from bench.verify.watch.replica import Replica
from bench.verify.watch.unwrap import is_zero_redundancy
from bench.verify.watch.verifier import ScriptVerifier


@dataclass(eq=False)
class Follower:
    guarded: Callable[[Hook], Hook]
    last_seen: int  # how many steps all optimizers had taken by then
    steps: int = 0
    verifier: ScriptVerifier | None = None  # from its first step among several ranks
    replica: Replica | None = None  # while it is in use
    probe: ScriptProbe | None = None  # during a checked step
    is_owed_a_check: bool = False
    patience: int = 32  # the steps that the others may take before it counts as no longer used
    _hooks: ExitStack = field(default_factory=ExitStack)

    def is_due(self, every: int) -> bool:
        if not self.verifier:
            return False
        is_planned = self.steps.bit_count() == 1 or not self.steps % every
        return is_planned or self.is_owed_a_check or self.verifier.needs_next_step

    def begin_check(self, replica: Replica) -> ScriptProbe:
        probe = ScriptProbe(replica, self.guarded, self._hooks)
        probe.attach()
        self.replica, self.probe, self.is_owed_a_check = replica, probe, False
        return probe

    def before_update(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Arguments | None:
        if not ((probe := self.probe) and (verifier := self.verifier)):
            return None
        unchecked = [probe.replica.weights(self.steps)]  # L-BFGS calls its closure again for other weights
        is_partitioned = bool(unchecked[0].spans) or is_zero_redundancy(probe.replica.optimizer)

        def check() -> None:
            if unchecked:
                with torch.no_grad():
                    verifier.before_update(*probe.evidence(unchecked.pop()), is_partitioned)
            else:
                verifier.note_gap("all calls of a step's closure but the first")

        return after_closure(self.guarded(check), arguments, named)

    def after_update(self) -> None:
        probe = self.end_check()
        if probe and (verifier := self.verifier):
            self.guarded(lambda: verifier.after_update(probe.replica.weights(self.steps)))()
        self.steps += 1

    def end_check(self) -> ScriptProbe | None:
        probe, self.probe = self.probe, None
        with suppress(Exception):
            self._hooks.close()
        return probe

    def release(self) -> None:
        """An optimizer that is no longer used must cost no time, nor keep its model in memory."""
        self.is_owed_a_check |= self.end_check() is not None
        self.replica = None
