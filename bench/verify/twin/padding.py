"""Calls the twin's model on each rank's batch by itself, where further padding changes its output.

A convolution sees the padding beside a picture, and one process pads to the largest picture of all. Like
batch norm over each rank's share, that is a difference which people accept, and it would hide any other. With
the outputs that the ranks had, all that follows the model can still be compared.
"""

from typing import Any

from torch import nn

from bench.probe.batches import tensors_by_place, with_values
from bench.probe.hooks import Arguments
from bench.system.tensors import fingerprint
from bench.verify.twin.counterparts import Counterparts


class SeparateCalls:
    """One call of a model, which may have to be made again for each rank."""

    def __init__(self, ranks: Counterparts, name: str, given: Arguments) -> None:
        self._ranks = ranks
        self._given = given
        self._theirs = ranks.events(name, ranks.counts[name] - 1)
        self._events = ranks.counts.total()
        self._buffers: list[int] = []
        self._output: Any = None

    def prepare(self, module: nn.Module) -> None:
        """Hook the module as its call begins. A hook that came later could not change its output."""

        def substitute(*_: object) -> Any:
            handle.remove()
            return self._output

        self._buffers = _buffers_of(module)
        handle = module.register_forward_hook(substitute, prepend=True)

    def replace(self, module: nn.Module, output: Any) -> bool:
        """Have the call return the outputs of separate calls. Return whether that could be done."""
        layout, inputs = self._ranks.layout, tensors_by_place(self._given)
        own = {place: tensor for place, tensor in tensors_by_place(output).items() if tensor.requires_grad}
        # Apart from the output, any event is a draw or a batch norm, which the ranks have had only once.
        is_repeatable = self._ranks.counts.total() == self._events + 1 and self._buffers == _buffers_of(
            module
        )
        if not (layout and is_repeatable) or any(
            event.tensors.keys() != inputs.keys() for event in self._theirs.values()
        ):
            return False
        if any(tensor.shape[:1] != (layout.length,) for tensor in own.values()):  # such as a loss
            return False
        outputs = {}
        for source, event in self._theirs.items():
            theirs = {place: tensor.to(inputs[place].device) for place, tensor in event.tensors.items()}
            args, kwargs = with_values(self._given, theirs)
            outputs[source] = tensors_by_place(module.forward(*args, **kwargs))
        joined = {}
        for place, tensor in own.items():
            parts = {source: tensors[place] for source, tensors in outputs.items() if place in tensors}
            is_alike = all(part.shape[1:] == tensor.shape[1:] for part in parts.values())
            joined[place] = layout.gather(parts, tensor) if is_alike else None
        if any(tensor is None for tensor in joined.values()):
            return False
        self._output = with_values(output, joined)
        return True


def _buffers_of(module: nn.Module) -> list[int]:
    return [fingerprint(buffer) for buffer in tensors_by_place(list(module.buffers())).values()]
