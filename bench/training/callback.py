"""What the loop calls around each step."""

from bench.workloads.plan import MicroBatch, Step


class Callback:
    """Sees each step and changes nothing. Only `before_forward` runs on the clock."""

    def before_step(self, step: Step) -> bool:
        """Returns whether it will look so closely that the step's time means nothing."""
        return False

    def before_forward(self, batch: MicroBatch) -> None: ...

    def after_exchange(self, rates: list[float]) -> None: ...

    def after_update(self) -> None: ...

    def after_step(self, step: Step) -> None:
        """The journal has the step by now."""
