"""Small jobs on a model's tensors that several backends share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def snapshot(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def restore(tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def broadcast(tensors: Iterable[Tensor], send: Callable[[Tensor], object]) -> None:
    """Give every rank rank 0's tensors, whatever their types, through one flat run of bytes."""
    # The widest first, so that each tensor's bytes stay aligned.
    ordered = sorted(tensors, key=Tensor.element_size, reverse=True)
    if not ordered:
        return
    flat = torch.cat([tensor.detach().reshape(-1).view(torch.uint8) for tensor in ordered])
    send(flat)
    pieces = zip(flat.split([tensor.nbytes for tensor in ordered]), ordered, strict=True)
    restore(ordered, (piece.view(tensor.dtype).view(tensor.shape) for piece, tensor in pieces))


def fill_missing_gradients(parameters: Sequence[Tensor]) -> Tensor:
    """Put zeros where a gradient is None. Returns 1 for each parameter that had one, else 0."""
    used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return used


def drop_unused_gradients(parameters: Sequence[Tensor], users: Tensor) -> None:
    for parameter, count in zip(parameters, users.tolist(), strict=True):
        if not count:
            parameter.grad = None


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


def loss_with_gradients(parameters: Sequence[Tensor], gradients: Iterable[Tensor | None]) -> Tensor:
    """A scalar whose backward pass hands each parameter the given gradient, and so fires its hooks."""
    return _GivenGradients.apply(list(gradients), *parameters)  # type: ignore[no-any-return]
