"""What torch's DDP needs around it in order to exchange sparse gradients as the contract asks.

DDP expects a sparse gradient only of an embedding layer's weight, and fails if a rank has none. It also
divides a gradient before it coalesces it, which rounds each use of a row by itself.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn


def as_embeddings(parameters: Iterable[Tensor]) -> nn.ModuleList:
    """Return layers that tell DDP of these parameters, if it meets them before those that really use them."""
    layers = nn.ModuleList()
    for parameter in parameters:
        layer = nn.Embedding(0, 0, sparse=True)
        layer.weight = parameter
        layers.append(layer)
    return layers


class SparseOffers:
    """Sees that DDP finds a coalesced gradient for each of these parameters, if only an empty one.

    It cannot be known beforehand whether the last pass will use a parameter. If not, DDP takes the gradient
    as that pass begins. So the gradient so far is offered coalesced, and taken back if more comes: to add to
    a coalesced gradient would round otherwise than the reference does.
    """

    def __init__(self, axes: Mapping[Tensor, int]) -> None:
        """`axes` has the number of sparse axes in each parameter's gradient."""
        self.parameters = list(axes)
        self._axes = axes
        self._before_offer: dict[Tensor, Tensor | None] = {}  # the gradients to which no more has come
        self._is_offering = False
        for parameter in axes:
            parameter.register_hook(partial(self._take_back, parameter))
            parameter.register_post_accumulate_grad_hook(self._offer_again)

    def offer(self) -> None:
        """Call this before the pass in which DDP exchanges."""
        self._is_offering = True
        self._before_offer = {parameter: parameter.grad for parameter in self.parameters}
        for parameter, so_far in self._before_offer.items():
            parameter.grad = self._empty(parameter) if so_far is None else so_far.coalesce()

    def close(self) -> Tensor:
        """Call this after that pass. Return 1 for each parameter that this rank used, and otherwise 0."""
        unused = {parameter for parameter, so_far in self._before_offer.items() if so_far is None}
        self._is_offering, self._before_offer = False, {}
        return torch.tensor([parameter not in unused for parameter in self.parameters], dtype=torch.int32)

    def _take_back(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and parameter in self._before_offer:
            parameter.grad = self._before_offer.pop(parameter)

    def _offer_again(self, parameter: Tensor) -> None:
        if self._is_offering and parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()

    def _empty(self, parameter: Tensor) -> Tensor:
        axes = self._axes[parameter]
        indices = torch.empty(axes, 0, dtype=torch.int64, device=parameter.device)
        values = parameter.new_empty(0, *parameter.shape[axes:])
        return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
