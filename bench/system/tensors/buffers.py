"""A model's buffers by name, and snapshots of them.

A forward pass may change a buffer in place, reassign it, resize it or create it. So restoring a snapshot, or
making room for another rank's buffers, has to restore which tensors there are as well as their values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from bench.probe.private.modules import buffer_table
from bench.system.tensors import assign, is_dense

# Each buffer's type, shape and strides. The list is empty for a buffer that is not dense.
Layout = dict[str, list[Any] | None]


def buffer_slots(model: nn.Module) -> dict[str, Tensor | None]:
    """Return all buffers. Unlike torch, list those that are None, and a shared one under each name."""
    return {
        f"{path}.{key}" if path else key: buffer
        for path, module in model.named_modules()
        for key, buffer in buffer_table(module).items()
    }


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in buffer_slots(model).items() if buffer is not None}


def buffer_bytes(model: nn.Module) -> int:
    """Return the size of the buffers that a backend sends, which are the dense ones."""
    return sum(buffer.nbytes for buffer in model.buffers() if is_dense(buffer))


def set_buffers(model: nn.Module, slots: Mapping[str, Tensor | None]) -> None:
    """Make these very tensors the model's buffers, and remove any others."""
    present = buffer_slots(model)
    changed = [name for name in slots if name not in present or slots[name] is not present[name]]
    for name in (*changed, *present.keys() - slots.keys()):
        path, _, key = name.rpartition(".")
        module = dict(model.named_modules()).get(path)
        if module is None:  # It has been taken out since.
            continue
        if name in slots:
            buffer_table(module)[key] = slots[name]
        else:
            del buffer_table(module)[key]


def layout_of(model: nn.Module) -> Layout:
    def described(buffer: Tensor) -> list[Any]:
        dtype = str(buffer.dtype).removeprefix("torch.")
        return [dtype, list(buffer.shape), list(buffer.stride())] if is_dense(buffer) else []

    return {name: None if b is None else described(b) for name, b in buffer_slots(model).items()}


def lay_out(model: nn.Module, layout: Layout) -> None:
    """Make room for another rank's buffers. Those that had to change hold nothing until they are sent."""
    present = layout_of(model)
    if present == layout:
        return
    before = buffer_slots(model)
    device = next(model.parameters()).device
    slots = {name: None if wanted is None else before.get(name) for name, wanted in layout.items()}
    for name, wanted in layout.items():
        if wanted and wanted != present.get(name):
            dtype, shape, strides = wanted
            slots[name] = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
    set_buffers(model, slots)


@dataclass(frozen=True)
class Buffers:
    """A snapshot of a model's buffers: the tensor that each name stood for, and a copy of its value."""

    tensors: dict[str, Tensor | None]
    values: dict[str, Tensor]
    parameters: Sequence[tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, model: nn.Module, with_parameters: bool = False) -> Self:
        """Take a snapshot. `with_parameters` is for a forward pass that writes to them, as to buffers."""
        tensors = buffer_slots(model)
        values = {name: tensor.detach().clone() for name, tensor in tensors.items() if tensor is not None}
        parameters = [(p, p.detach().clone()) for p in model.parameters()] if with_parameters else []
        return cls(tensors, values, parameters)

    def restore(self, model: nn.Module, counterparts: Mapping[int, Any] | None = None) -> None:
        """Put the snapshot back, or into another model whose tensors are given by the ids of the first's."""
        slots = dict(self.tensors)
        for name, value in self.values.items():
            target = slots[name] if counterparts is None else counterparts.get(id(slots[name]))
            if target is not None:
                assign(target, value)
            slots[name] = value.clone() if target is None else target
        set_buffers(model, slots)
        for parameter, value in self.parameters:
            assign(parameter if counterparts is None else counterparts[id(parameter)], value)
