"""A model's buffers by name. A forward pass may change one in place, reassign it, resize it or create it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from bench.system.tensors import assign, is_dense

# For each buffer: its type, its shape and its strides; none of them if it is not dense.
Layout = dict[str, list[Any] | None]


def buffer_slots(model: nn.Module) -> dict[str, Tensor | None]:
    """Unlike torch's `named_buffers`, with those that are None, and a shared one under each name."""
    return {
        f"{path}.{key}" if path else key: buffer
        for path, module in model.named_modules()
        for key, buffer in module._buffers.items()
    }


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in buffer_slots(model).items() if buffer is not None}


def buffer_bytes(model: nn.Module) -> int:
    """Of those that are sent."""
    return sum(buffer.nbytes for buffer in model.buffers() if is_dense(buffer))


def set_buffers(model: nn.Module, slots: Mapping[str, Tensor | None]) -> None:
    """These very tensors, and no others."""
    present = buffer_slots(model)
    changed = [name for name in slots if name not in present or slots[name] is not present[name]]
    for name in (*changed, *present.keys() - slots.keys()):
        path, _, key = name.rpartition(".")
        if (module := dict(model.named_modules()).get(path)) is None:  # it has been taken out since
            continue
        if name in slots:
            module._buffers[key] = slots[name]
        else:
            del module._buffers[key]


def layout_of(model: nn.Module) -> Layout:
    def described(buffer: Tensor) -> list[Any]:
        dtype = str(buffer.dtype).removeprefix("torch.")
        return [dtype, list(buffer.shape), list(buffer.stride())] if is_dense(buffer) else []

    return {name: None if b is None else described(b) for name, b in buffer_slots(model).items()}


def lay_out(model: nn.Module, layout: Layout) -> None:
    """Make room for another rank's buffers. Those that had to change hold nothing until they are sent."""
    if (present := layout_of(model)) == layout:
        return
    before, device = buffer_slots(model), next(model.parameters()).device
    slots = {name: None if wanted is None else before.get(name) for name, wanted in layout.items()}
    for name, wanted in layout.items():
        if wanted and wanted != present.get(name):
            dtype, shape, strides = wanted
            slots[name] = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
    set_buffers(model, slots)


@dataclass(frozen=True)
class Buffers:
    """A snapshot: for each name, the tensor that it stood for and a copy of its value."""

    tensors: dict[str, Tensor | None]
    values: dict[str, Tensor]
    parameters: Sequence[tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, model: nn.Module, with_parameters: bool = False) -> Self:
        """A parameter that the forward pass writes to, such as a teacher's average, acts as a buffer."""
        tensors = buffer_slots(model)
        values = {name: tensor.detach().clone() for name, tensor in tensors.items() if tensor is not None}
        parameters = [(p, p.detach().clone()) for p in model.parameters()] if with_parameters else []
        return cls(tensors, values, parameters)

    def restore(self, model: nn.Module, counterparts: Mapping[int, Any] | None = None) -> None:
        """Into the model that it is of; or into another, given its tensors by the ids of the first's."""
        slots = dict(self.tensors)
        for name, value in self.values.items():
            target = slots[name] if counterparts is None else counterparts.get(id(slots[name]))
            if target is not None:
                assign(target, value)
            slots[name] = value.clone() if target is None else target
        set_buffers(model, slots)
        for parameter, value in self.parameters:
            assign(parameter if counterparts is None else counterparts[id(parameter)], value)
