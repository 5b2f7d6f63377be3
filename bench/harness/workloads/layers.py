"""A model's timeline without a clock, for `predict`.

One forward pass on a made-up sample shows the order in which the model uses its parameters, and torch counts
the FLOPs from each one's first use to the next one's.

The size of a sparse gradient depends on the data. Where that is given, real micro-batches go through the
model, and their rows are counted. Otherwise each sample is assumed to touch rows of its own.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from bench.config.schema import ModelConfig
from bench.errors import BadInput
from bench.harness.workloads.data import CustomData, Data
from bench.harness.workloads.models import architecture_of
from bench.harness.workloads.objective import Objective, keywords_for
from bench.harness.workloads.plan import Indices
from bench.harness.workloads.rows import MOST_PASSES, RowCounter, declared_sparse, sparse_rows
from bench.probe.private.distributed import IGNORED_BY_DDP
from bench.records.sparse_rows import SparseRows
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
_FIRST_LAYERS = (*_EMBEDDINGS, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MEASURE = "Time your training on 1, 2 and 4 nodes, and give measured=steps.csv"
_LEAST_PASSES = 8  # in which the rows of sparse gradients are counted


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
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise BadInput(f"The model leaves {name} without a shape. Call it once before returning it.")
        if parameter.requires_grad and not is_dense(parameter):
            raise BadInput(f"{name} is itself a sparse tensor, which no backend sends. {_MEASURE}.")
    kept = named_trainable(model).keys() & set(getattr(model, IGNORED_BY_DDP, ()))
    if kept:
        raise BadInput(
            f"The model keeps {min(kept)} out of DDP's exchange, and what it sends instead is unknown. "
            f"{_MEASURE}."
        )


def counted_timeline(model: nn.Module, shape: Sequence[int] | None) -> Timeline:
    """Count the FLOPs of one made-up sample, and raise whatever the model raises on it."""
    forward = partial(model, _sample(model, shape))
    uses = _trace(model, forward)
    sparse = _one_row_each(model)
    for name, rows in uses.lookups.items():
        sparse[name] = sparse_rows(model.get_parameter(name), uses.sparse_axes[name], {1: rows})
    dense = _dense_after_all(model, forward, list(sparse))
    sparse = {name: rows for name, rows in sparse.items() if name not in dense}
    if not (sparse or any(uses.flops().values())):
        raise ValueError("torch counted no arithmetic in its forward pass")
    return _timeline(model, uses.flops(), sparse)


def timeline_by_size(model: nn.Module) -> Timeline:
    """Give each tensor time in proportion to its elements, as in a stack of linear layers."""
    return _timeline(model, {}, _one_row_each(model))


def timeline_on_data(model: nn.Module, data: Data, batch_size: int, accumulate: int) -> Timeline:
    """Count the FLOPs of a real sample and the rows of real micro-batches. Raise what the model raises."""
    if isinstance(data, CustomData):
        data.open()
    dtype = next(iter(named_trainable(model).values())).dtype
    passes = min(max(_LEAST_PASSES, 2 * accumulate), MOST_PASSES)
    order = np.random.RandomState(0).permutation(len(data.train))

    def loaded(indices: Indices, seed: int) -> Callable[[], Any]:
        """Load these samples, and return their forward pass."""
        batch = data.batch(indices, test=False, seed=seed, dtype=dtype, augment="none")
        return partial(Objective(keywords=keywords_for(model, batch)).output, model, batch)

    counter = RowCounter(model)
    model.train()
    for number, indices in enumerate(np.resize(order, (passes, batch_size))):
        forward = loaded(indices, number)
        _stand_in_loss(forward()).backward()
        for name, parameter in named_trainable(model).items():
            counter.see(name, parameter.grad)
        counter.end_pass()
        model.zero_grad()
        if not counter.counted(batch_size):
            break
    uses = _trace(model, loaded(order[:1], 0))
    return _timeline(model, uses.flops(), counter.counted(batch_size))


def element_bytes(model: nn.Module, timeline: Timeline) -> float:
    """Return the mean size of a dense gradient's element, since a model may mix 16 and 32 bits."""
    named = named_trainable(model)
    dense = [named[layer.name] for layer in timeline.layers if not layer.sparse] or list(named.values())
    return sum(p.nbytes for p in dense) / sum(p.numel() for p in dense)


def frozen_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)


def _timeline(model: nn.Module, flops: Mapping[str, int], sparse: Mapping[str, SparseRows]) -> Timeline:
    """Lay out FLOPs that are in the order of use. The backward pass goes back, and takes twice as long.

    Without any FLOPs, as where a model only looks rows up, the tensors' sizes stand in for them.
    """
    if not any(flops.values()):
        flops = _sizes(model, sparse)
    turns = {name: turn for turn, name in enumerate(reversed(list(flops)))}
    layers = []
    for name, parameter in named_trainable(model).items():
        forward, turn = flops.get(name, 0), turns.get(name, len(turns))
        layers.append(Layer(name, tuple(parameter.shape), forward, 2 * forward, turn, sparse.get(name)))
    return Timeline(1, tuple(layers), buffer_bytes(model))


def _sizes(model: nn.Module, sparse: Mapping[str, SparseRows]) -> dict[str, int]:
    """Return the elements of each tensor that a sample works with. Of a sparse one, that is a row."""
    named = named_trainable(model)
    return {name: p.numel() // (sparse[name].total if name in sparse else 1) for name, p in named.items()}


def _one_row_each(model: nn.Module) -> dict[str, SparseRows]:
    """Assume that a sample touches one row of each sparse embedding, as in a recommender."""
    named = named_trainable(model)
    return {name: sparse_rows(named[name], 1, {1: 1}) for name in declared_sparse(model)}


def _dense_after_all(model: nn.Module, forward: Callable[[], Any], names: Sequence[str]) -> set[str]:
    """Name those of these tables that get a dense gradient, as one does that is also the output layer."""
    if names:
        with suppress(RuntimeError):  # The meta device lacks some sparse kernels.
            tables = [model.get_parameter(name) for name in names]
            gradients = torch.autograd.grad(_stand_in_loss(forward()), tables, allow_unused=True)
            return {n for n, g in zip(names, gradients, strict=True) if g is not None and not g.is_sparse}
    return set()


def _stand_in_loss(output: Any) -> Tensor:
    """Sum up an output. Which rows have a gradient depends only on which were looked up."""
    tensors = tensors_in([output, getattr(output, "loss", None), getattr(output, "logits", None)])
    return torch.stack([tensor.float().sum() for tensor in tensors if tensor.requires_grad]).sum()


def _trace(model: nn.Module, forward: Callable[[], Any]) -> "_FirstUses":
    counter = FlopCounterMode(display=False)
    uses = _FirstUses(named_trainable(model), counter.get_total_flops)
    model.eval()
    with torch.no_grad(), counter, uses:
        forward()
    return uses


def _sample(model: nn.Module, shape: Sequence[int] | None) -> Tensor:
    """Make up a batch of one sample, of a kind that the model's first layer takes."""
    first = next((module for module in model.modules() if isinstance(module, _FIRST_LAYERS)), None)
    like = next(model.parameters()) if first is None else first.weight
    if isinstance(first, _EMBEDDINGS):
        return like.new_zeros(1, *shape or [_TOKENS], dtype=torch.long)
    if shape or first is None:
        return like.new_zeros(1, *shape or ())
    if isinstance(first, nn.Linear):
        return like.new_zeros(1, first.in_features)
    axes = len(first.kernel_size)
    return like.new_zeros(1, first.in_channels, *[_SIDES[axes]] * axes)


class _FirstUses(TorchFunctionMode):
    """Notes how many FLOPs had been counted when each parameter was first used, and each sparse lookup."""

    def __init__(self, parameters: Mapping[str, Tensor], total_flops: Callable[[], int]) -> None:
        super().__init__()
        self.total_flops = total_flops
        self.lookups = Counter[str]()  # the rows, with any repeats
        self.sparse_axes: dict[str, int] = {}
        self._flops_before: dict[str, int] = {}
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}

    def flops(self) -> dict[str, int]:
        """Return the FLOPs from each parameter's first use to the next one's, in that order."""
        ends = [*list(self._flops_before.values())[1:], self.total_flops()]
        spans = zip(self._flops_before, [0, *ends], ends, strict=False)
        return {name: end - start for name, start, end in spans}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_in([args, kwargs]))
        used = [self._names[id(given)] for given in tensors if id(given) in self._names]
        # F.embedding and F.embedding_bag take the first keyword, and torch.gather the second.
        if used and (kwargs.get("sparse") or kwargs.get("sparse_grad")):
            indices = next(given for given in tensors if not given.is_floating_point())
            self.lookups[used[0]] += indices.numel()
            self.sparse_axes[used[0]] = 1 if kwargs.get("sparse") else self._parameters[used[0]].dim()
        before = self.total_flops() if used else 0
        result = function(*args, **kwargs)
        if list(tensors_in(result)):  # To ask for a weight's type or shape is no use of it.
            for name in used:
                self._flops_before.setdefault(name, before)
        return result
