"""A model's timeline without a clock, for `predict`.

One forward pass on a made-up sample shows the order in which the model uses its parameters, and torch counts
the FLOPs from each one's first use to the next one's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from bench.config.schema import ModelConfig
from bench.errors import BadInput
from bench.harness.workloads.models import architecture_of
from bench.probe.private.distributed import IGNORED_BY_DDP
from bench.records.timeline import Layer, Timeline
from bench.system.tensors import is_dense, named_trainable, tensors_in
from bench.system.tensors.buffers import buffer_bytes

_IMAGENET = ((3, 224, 224), 1000)
_MNIST = ((1, 28, 28), 10)
_FOR_MNIST = ("convnet", "branchnet", "transformer")
# A made-up input has so many tokens, or sides of this length by the number of its axes.
_TOKENS = 64
_SIDES = {1: 1024, 2: 224, 3: 32}
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_FIRST_LAYERS = (nn.Embedding, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MEASURE = "Time your training on 1, 2 and 4 nodes, and give measured=steps.csv"


def build(config: ModelConfig, shape: Sequence[int] | None) -> tuple[nn.Module, Sequence[int] | None]:
    """Return the model, and one input's shape if that is known. A named model is for ImageNet or MNIST."""
    usual, classes = _MNIST if config.name in _FOR_MNIST else _IMAGENET
    if config.name == "inception_v3":
        usual = (3, 299, 299)
    model = architecture_of(config).build(tuple(shape or usual), classes)
    if not named_trainable(model):
        raise BadInput("The model has no parameter that trains. Unfreeze some.")
    _refuse_unknown_bytes(model)
    return model, shape if config.factory else shape or usual


def _refuse_unknown_bytes(model: nn.Module) -> None:
    """Refuse a model whose parameters do not say how many bytes a step exchanges."""
    for path, module in model.named_modules():
        if isinstance(module, _EMBEDDINGS) and module.sparse and module.weight.requires_grad:
            raise _sparse(f"{path}.weight".lstrip("."))
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise BadInput(f"The model leaves {name} without a shape. Call it once before returning it.")
        if parameter.requires_grad and not is_dense(parameter):
            raise _sparse(name)
    kept = named_trainable(model).keys() & set(getattr(model, IGNORED_BY_DDP, ()))
    if kept:
        raise BadInput(
            f"The model keeps {min(kept)} out of DDP's exchange, and what it sends instead is unknown. "
            f"{_MEASURE}."
        )


def _sparse(name: str) -> BadInput:
    return BadInput(
        f"{name} has a sparse gradient. Its bytes depend on which rows your data touches, and it is gathered "
        f"where a dense one is summed, so predict has no model of it. {_MEASURE}; or, if you will train "
        "with dense gradients, build the model with sparse=False."
    )


def counted_timeline(model: nn.Module, shape: Sequence[int] | None) -> Timeline:
    """Count the FLOPs of one made-up sample, and raise whatever the model raises on it."""
    counter = FlopCounterMode(display=False)
    uses = _FirstUses(named_trainable(model), counter.get_total_flops)
    sample = _sample(model, shape)
    with torch.no_grad(), counter, uses:
        model.eval()(sample)
    ends = [*list(uses.flops_before.values())[1:], counter.get_total_flops()]
    flops = {name: end - start for name, start, end in zip(uses.flops_before, [0, *ends], ends, strict=False)}
    if not any(flops.values()):
        raise ValueError("torch counted no arithmetic in its forward pass")
    return _timeline(model, flops)


def timeline_by_size(model: nn.Module) -> Timeline:
    """Give each tensor time in proportion to its elements, as in a stack of linear layers."""
    return _timeline(model, {name: parameter.numel() for name, parameter in named_trainable(model).items()})


def element_bytes(model: nn.Module) -> float:
    """Return the mean size of a gradient's element, since a model may mix 16 and 32 bits."""
    parameters = named_trainable(model).values()
    return sum(p.nbytes for p in parameters) / sum(p.numel() for p in parameters)


def frozen_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)


def _timeline(model: nn.Module, flops: Mapping[str, int]) -> Timeline:
    """Lay out FLOPs that are in the order of use. The backward pass goes back, and takes twice as long."""
    turns = {name: turn for turn, name in enumerate(reversed(list(flops)))}
    layers = (
        Layer(name, tuple(p.shape), flops.get(name, 0), 2 * flops.get(name, 0), turns.get(name, len(turns)))
        for name, p in named_trainable(model).items()
    )
    return Timeline(1, tuple(layers), buffer_bytes(model))


def _sample(model: nn.Module, shape: Sequence[int] | None) -> Tensor:
    """Make up a batch of one sample, of a kind that the model's first layer takes."""
    first = next((module for module in model.modules() if isinstance(module, _FIRST_LAYERS)), None)
    like = next(model.parameters()) if first is None else first.weight
    if isinstance(first, nn.Embedding):
        return like.new_zeros(1, *shape or [_TOKENS], dtype=torch.long)
    if shape or first is None:
        return like.new_zeros(1, *shape or ())
    if isinstance(first, nn.Linear):
        return like.new_zeros(1, first.in_features)
    axes = len(first.kernel_size)
    return like.new_zeros(1, first.in_channels, *[_SIDES[axes]] * axes)


class _FirstUses(TorchFunctionMode):
    """Notes how many FLOPs had been counted when each parameter was first used."""

    def __init__(self, parameters: Mapping[str, Tensor], flops: Callable[[], int]) -> None:
        super().__init__()
        self.flops_before: dict[str, int] = {}
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._flops = flops

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = [self._names[id(given)] for given in tensors_in([args, kwargs]) if id(given) in self._names]
        if used and kwargs and (kwargs.get("sparse") or kwargs.get("sparse_grad")):
            raise _sparse(used[0])  # F.embedding and torch.gather take these keywords.
        before = self._flops() if used else 0
        result = function(*args, **kwargs or {})
        if list(tensors_in(result)):  # To ask for a weight's type or shape is no use of it.
            for name in used:
                self.flops_before.setdefault(name, before)
        return result
