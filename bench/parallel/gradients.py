"""Small jobs on a model's gradients that several backends share."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def declared_sparse(model: nn.Module) -> list[str]:
    """Return the names of the trainable weights whose layers say that their gradients are sparse."""
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = {parameter for layer in embeddings if layer.sparse for parameter in layer.parameters()}
    return [name for name, p in model.named_parameters() if p in sparse and p.requires_grad]


def fill_missing_gradients(parameters: Collection[Tensor]) -> Tensor:
    """Put zeros where a gradient is None. Return 1 for each parameter that had one, and otherwise 0."""
    used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return used


def drop_unused_gradients(parameters: Sequence[Tensor], users: Tensor) -> None:
    """Put None back where no rank used a parameter, since zeros would let momentum and decay move it."""
    for parameter, count in zip(parameters, users.tolist(), strict=True):
        if not count:
            parameter.grad = None


def loss_with_gradients(parameters: Sequence[Tensor], gradients: Iterable[Tensor | None]) -> Tensor:
    """Return a scalar whose backward pass hands each parameter that gradient, and so fires its hooks."""
    return _GivenGradients.apply(list(gradients), *parameters)  # type: ignore[no-any-return]


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients
