"""What the trainer calls around each step."""

from collections.abc import Sequence
from typing import Any

from bench.backends.engine import Engine, Settings
from bench.records import StepRow
from bench.state.norms import Norms
from bench.workloads.plan import MicroBatch, Step


class Callback:
    """It is made while the model is still plain. Only `before_forward` runs on the step's clock."""

    # Under this name a checkpoint keeps its `state_dict`, which is JSON and the same on every rank.
    checkpoint_key: str | None = None

    def setup(self, engine: Engine) -> None: ...

    def before_step(self, step: Step) -> bool:
        """Returns whether it will look so closely that the step's time means nothing."""
        return False

    def before_forward(self, batch: MicroBatch) -> None: ...

    def after_exchange(self, settings: Sequence[Settings]) -> None: ...

    def after_update(self) -> None: ...

    def after_step(self, step: Step) -> None:
        """The journal has the step by now."""

    def on_rows(self, rows: Sequence[StepRow]) -> None:
        """The journal has gathered these steps from all ranks."""

    def on_train_end(self, diverged: bool) -> None: ...

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class GradientStatistics(Callback):
    """A run has at most one. The learning rate may depend on what it measures."""

    @property
    def noise_scale(self) -> float | None:
        return None

    def measure(self, step: Step) -> Norms | None:
        """Collective, after the exchange and on the clock."""
        return None
