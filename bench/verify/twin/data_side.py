"""What a rank and the twin each do about the data of a step: its inputs, its labels and its random draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from bench.probe.hooks import Arguments
from bench.probe.private.tensors import leaves_by_path, with_leaves
from bench.probe.shards import is_ordinary
from bench.system.tensors import is_dense
from bench.verify.twin.protocol import Event

if TYPE_CHECKING:
    from bench.verify.twin.updates import UpdateListener


class DataSide(ABC):
    """A rank records the data, and the twin is handed it."""

    def __init__(self, listener: "UpdateListener") -> None:
        self._listener = listener

    def on_call(self, name: str, is_training: bool, given: Arguments) -> Arguments | None:
        """A model is called, and by no other. Return other arguments for it, or None."""
        found = {place: t for place, t in leaves_by_path(given).items() if isinstance(t, Tensor) and t.dim()}
        tensors = {
            place: t for place, t in found.items() if is_ordinary(t) and is_dense(t) and not t.is_nested
        }
        rows = next((len(tensor) for tensor in tensors.values()), 0)
        update = self._listener.update
        if is_training:
            update.calls += 1
            update.rows = update.rows or rows
        data = {place: tensor for place, tensor in tensors.items() if not tensor.requires_grad}
        replaced = self.on_inputs(Event(name, is_training, data, rows))
        return with_leaves(given, replaced) if replaced else None

    @abstractmethod
    def on_inputs(self, call: Event) -> dict[str, Tensor]:
        """Return those tensors that are to be replaced, in a call that no other module has made."""

    @abstractmethod
    def on_draw(self, name: str, draw: Callable[[], Tensor]) -> Tensor:
        """Return the result of a random operation, which `draw` makes."""

    @abstractmethod
    def on_target(self, target: Event) -> Tensor:
        """Return the target that one of torch's losses is to get."""

    @abstractmethod
    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """Return the result of a batch norm in training."""

    @abstractmethod
    def on_pass_end(self) -> None:
        """A backward pass has ended."""

    @abstractmethod
    def on_step_end(self) -> None:
        """Complete the listener's `update`, which is about to be posted."""
