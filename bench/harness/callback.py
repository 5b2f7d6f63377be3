"""The points of a run at which the loop calls out, for tests, checkpoints, checks and the like."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from bench.harness.workloads.plan import MicroBatch, Step
from bench.parallel.engine import Engine, Settings
from bench.records import StepRow


class Callback:
    """Does nothing until a subclass overrides a method. They are listed in the order in which they come.

    A callback is made while the model is still plain. Only `before_forward` runs on the step's clock. But in
    a step that crosses the barrier, `after_exchange` and `after_update` come when those have only been
    started, and the clock runs on through all that follows.
    """

    # Under this name a checkpoint keeps its `state_dict`, which is JSON and the same on every rank.
    checkpoint_key: str | None = None

    def setup(self, engine: Engine) -> None:
        """The engine has been made, and takes hooks."""

    def after_setup(self, engine: Engine) -> None:
        """All hooks are in place, the backend's and ours, and no pass has been made."""

    def needs_barrier(self, step: int) -> bool:
        """Return whether that step's update must be whole by `after_step`."""
        return False

    def before_step(self, step: Step) -> bool:
        """Return whether it will look so closely that the step's time means nothing."""
        return False

    def before_forward(self, batch: MicroBatch) -> None: ...

    def before_late_update(self, gradients: Mapping[str, Tensor | None]) -> None:
        """The last step crossed the barrier, and these of its gradients are about to be applied."""

    def after_late_update(self, names: Collection[str]) -> None:
        """Those parameters have been updated."""

    def after_late_updates(self) -> None:
        """All parameters have been updated, and the step's first backward pass has not begun."""

    def after_exchange(self, settings: Sequence[Settings]) -> None:
        """The gradients are the mean, and will be applied with these settings."""

    def after_update(self) -> None: ...

    def on_rows(self, rows: Sequence[StepRow]) -> None:
        """The journal has gathered these steps from all ranks, as it does every few steps."""

    def after_step(self, step: Step) -> None:
        """The step has been entered into this rank's journal."""

    def on_train_end(self, diverged: bool) -> None: ...

    def after_close(self) -> None:
        """The backend has been closed, and the weights are the run's result."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...
