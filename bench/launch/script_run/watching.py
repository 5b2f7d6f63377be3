"""The verdict on a script's exchange: that of `bench.watch`, in the few steps that are not timed."""

import os
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch.optim import Optimizer

from bench.config.schema import Config
from bench.launch.script_run.protocol import ExchangeVerdict
from bench.launch.script_run.timer import StepTimer
from bench.probe.parallelized import strategies
from bench.records import may_drift
from bench.verify.replay.traffic import sent_by_connection
from bench.verify.watch.verifier import Findings
from bench.verify.watch.watcher import Watcher

_INTERFACE = "GLOO_SOCKET_IFNAME"
_STEPS_FOR_TWO_LAST = 10


def checked_steps(config: Config) -> Container[int]:
    """Return the first step and the last ones. A check in between would spoil the times of its neighbours."""
    steps = config.steps or 0
    if config.check == "every_step":
        return range(steps)
    return {0, steps - 1, steps - 2} if steps >= _STEPS_FOR_TWO_LAST else {0, steps - 1}


class ExchangeWatcher(Watcher):
    """Watches off the clock and off the link, and prints nothing."""

    patience = 3  # The hooks that await an idle optimizer's step would keep the others' from being timed.

    def __init__(self, config: Config, timer: StepTimer, side_interface: str) -> None:
        self.findings = Findings(config.expected_causes, None)
        self.findings.may_drift = may_drift(vars(config.backend))
        self.connections: set[str] = set()  # its own, whose bytes are not the exchange's
        self._timer = timer
        self._side_interface = side_interface
        super().__init__(self.findings, None, None, checked_steps(config).__contains__, config.timeout)

    def outcome(self) -> ExchangeVerdict:
        result, excused = self.findings.result, sorted(self.findings.ledger.excused)
        errors = self.findings.gradient_errors
        error = sum(errors) / len(errors) if errors else None
        return ExchangeVerdict(result.verdict, result.finding, result.steps_checked, error, list(excused))

    def notes(self) -> list[str]:
        """Return its notes, but for those that only name the backend."""
        obvious = set(map(str, strategies()))
        return [note for note in self.findings.result.notes if note not in obvious]

    def before_step(self, optimizer: Optimizer) -> None:
        with self._off_the_clock():
            super().before_step(optimizer)

    def before_update(self, optimizer: Optimizer) -> None:
        with self._off_the_clock():
            super().before_update(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        with self._off_the_clock():
            super().after_step(optimizer)

    def _off_the_clock(self) -> AbstractContextManager[object]:
        clock = self._timer.clock
        return clock.during(None) if clock and self.is_checking else nullcontext()

    @contextmanager
    def connecting(self) -> Iterator[None]:
        link, before = os.environ[_INTERFACE], sent_by_connection()
        os.environ[_INTERFACE] = self._side_interface
        try:
            yield
        finally:
            os.environ[_INTERFACE] = link
            self.connections |= sent_by_connection().keys() - before.keys()

    def say(self, text: str) -> None:
        """Leave it to the run's summary."""
