"""A model's timeline without a clock: the order in which a pass uses its tensors, and the FLOPs between."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from bench.config.schema import ModelConfig
from bench.errors import BadInput
from bench.harness.workloads.external_models import architecture_of
from bench.records.timeline import Layer, Timeline
from bench.system.tensors import is_dense
from bench.system.tensors.buffers import buffer_bytes

_IMAGENET, _MNIST = ((3, 224, 224), 1000), ((1, 28, 28), 10)
_FOR_MNIST = ("convnet", "branchnet", "transformer")
_TOKENS, _SIDES = 64, {1: 1024, 2: 224, 3: 32}  # of a made-up input, by its axes
_FIRST_LAYERS = (nn.Embedding, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MEASURE = "Time your training on 1, 2 and 4 nodes, and give measured=steps.csv"


def build(config: ModelConfig, shape: Sequence[int] | None) -> tuple[nn.Module, Sequence[int] | None]:
    """With the shape of one input, if that is known. A named model has ImageNet's size, or MNIST's."""
    usual, classes = _MNIST if config.name in _FOR_MNIST else _IMAGENET
    usual = (3, 299, 299) if config.name == "inception_v3" else usual
    model = architecture_of(config).build(tuple(shape or usual), classes)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput("The model has no parameter that trains. Unfreeze some.")
    _refuse_unknown_bytes(model)
    return model, shape if config.factory else shape or usual


def _refuse_unknown_bytes(model: nn.Module) -> None:
    """Refuse a model whose parameters do not say how many bytes a step exchanges."""
    for path, module in model.named_modules():
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and module.weight.requires_grad
        ):
            raise _sparse(f"{path}.weight".lstrip("."))
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise BadInput(f"The model leaves {name} without a shape. Call it once before returning it.")
        if parameter.requires_grad and not is_dense(parameter):
            raise _sparse(name)
    if kept := _trainable(model).keys() & set(getattr(model, "_ddp_params_and_buffers_to_ignore", ())):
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
    """Of one made-up sample. It raises whatever the model does on that."""
    counter = FlopCounterMode(display=False)
    uses = _FirstUses(_trainable(model), counter.get_total_flops)
    sample = _sample(model, shape)
    with torch.no_grad(), counter, uses:
        model.eval()(sample)
    ends = [*list(uses.flops_before.values())[1:], counter.get_total_flops()]
    flops = {name: end - start for name, start, end in zip(uses.flops_before, [0, *ends], ends, strict=False)}
    if not any(flops.values()):
        raise ValueError("torch counted no arithmetic in its forward pass")
    return _timeline(model, flops)


def timeline_by_size(model: nn.Module) -> Timeline:
    """Each tensor's time is in proportion to its elements, as in a stack of linear layers."""
    return _timeline(model, {name: parameter.numel() for name, parameter in _trainable(model).items()})


def element_bytes(model: nn.Module) -> float:
    """Return the mean size of a gradient's element, since a model may mix 16 and 32 bits."""
    parameters = _trainable(model).values()
    return sum(p.nbytes for p in parameters) / sum(p.numel() for p in parameters)


def frozen_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)


def _timeline(model: nn.Module, flops: Mapping[str, int]) -> Timeline:
    """`flops` is in the order of use. The backward pass goes the other way, and takes twice as long."""
    turns = {name: turn for turn, name in enumerate(reversed(list(flops)))}
    layers = (
        Layer(name, tuple(p.shape), flops.get(name, 0), 2 * flops.get(name, 0), turns.get(name, len(turns)))
        for name, p in _trainable(model).items()
    )
    return Timeline(1, tuple(layers), buffer_bytes(model))


def _trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _sample(model: nn.Module, shape: Sequence[int] | None) -> Tensor:
    """Such as its first layer takes."""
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
    def __init__(self, parameters: Mapping[str, Tensor], flops: Callable[[], int]) -> None:
        super().__init__()
        self.flops_before: dict[str, int] = {}
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._flops = flops

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = [self._names[id(leaf)] for leaf in tree_leaves([args, kwargs]) if id(leaf) in self._names]
        if used and kwargs and (kwargs.get("sparse") or kwargs.get("sparse_grad")):
            raise _sparse(used[0])  # as from F.embedding or torch.gather
        before = self._flops() if used else 0
        result = function(*args, **kwargs or {})
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # asking for its dtype is no use
            for name in used:
                self.flops_before.setdefault(name, before)
        return result
