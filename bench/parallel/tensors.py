"""Small jobs on a model's tensors that several backends share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bench.system.tensors import flatten, is_dense


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def broadcast(tensors: Iterable[Tensor], send: Callable[[Tensor], object]) -> None:
    """Give every rank rank 0's dense tensors, whatever their types, through one flat run of bytes."""
    flat, write_back = flatten(filter(is_dense, tensors))
    if len(flat):
        send(flat)
        write_back(flat)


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


@contextmanager
def hooks_suspended(parameters: Iterable[Tensor]) -> Iterator[None]:
    """For a backward pass that is none of the model's, whose own hooks would be handed None."""
    kinds = (hooks for p in parameters for hooks in (p._backward_hooks, p._post_accumulate_grad_hooks))
    suspended = [(hooks, dict(hooks)) for hooks in kinds if hooks]
    for hooks, _ in suspended:
        hooks.clear()
    yield
    for hooks, items in suspended:
        hooks.update(items)


def loss_with_gradients(parameters: Sequence[Tensor], gradients: Iterable[Tensor | None]) -> Tensor:
    """A scalar whose backward pass hands each parameter the given gradient, and so fires its hooks."""
    return _GivenGradients.apply(list(gradients), *parameters)  # type: ignore[no-any-return]
