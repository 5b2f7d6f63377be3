"""What the trainer calls around each step."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from bench.harness.workloads.plan import MicroBatch, Step
from bench.parallel.engine import Engine, Settings
from bench.records import StepRow
from bench.system.tensors.norms import Norms


class Callback:
    """It is made while the model is still plain. Only `before_forward` runs on the step's clock.

    In a step that crosses the barrier, `after_exchange` and `after_update` come when those have only been
    started, and the clock runs on through all that follows.
    """

    # Under this name a checkpoint keeps its `state_dict`, which is JSON and the same on every rank.
    checkpoint_key: str | None = None

    def setup(self, engine: Engine) -> None: ...

    def after_setup(self, engine: Engine) -> None:
        """All hooks are in place, the backend's and ours, and no pass has been made."""

    def needs_barrier(self, step: int) -> bool:
        """Whether that step's update must be done by `after_step`."""
        return False

    def before_step(self, step: Step) -> bool:
        """Returns whether it will look so closely that the step's time means nothing."""
        return False

    def before_forward(self, batch: MicroBatch) -> None: ...

    def before_late_update(self, gradients: Mapping[str, Tensor | None]) -> None:
        """The last step crossed the barrier, and these of its gradients are about to be applied."""

    def after_late_update(self, names: Collection[str]) -> None:
        """Those parameters have been updated."""

    def after_late_updates(self) -> None:
        """All have been, and the step's first backward pass has not begun."""

    def after_exchange(self, settings: Sequence[Settings]) -> None: ...

    def after_update(self) -> None: ...

    def after_step(self, step: Step) -> None:
        """The journal has the step by now."""

    def on_rows(self, rows: Sequence[StepRow]) -> None:
        """The journal has gathered these steps from all ranks."""

    def on_train_end(self, diverged: bool) -> None: ...

    def after_close(self) -> None:
        """The backend has been closed, and the weights are the run's result."""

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
