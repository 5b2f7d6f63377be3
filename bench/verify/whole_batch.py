"""Holds the first step's gradient against that of one pass over all its samples.

The verdict holds a run to a reference that makes the same micro-batches. This says whether that split
itself changes what is learned.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from bench.harness.workloads.data import Batch
from bench.harness.workloads.objective import Targets, labels_in
from bench.harness.workloads.plan import Step
from bench.harness.workloads.workload import Workload
from bench.probe.private.modules import KERNELS, is_batch_norm
from bench.records import WholeBatch
from bench.system.devices import random_states
from bench.system.patching import around
from bench.system.tensors import is_dense, mapped, tensors_in
from bench.system.tensors.buffers import Buffers

# Other kernels may flip a ReLU, which moves the gradient but not the loss. So it takes both to see less.
_TOLERANCE = 1e-2
_TOLERANCE_IF_LOSS_DIFFERS = 1e-4
_LOSS_TOLERANCE = 1e-5
# A backward pass has temporary tensors besides those that were saved for it.
_HEADROOM = 3
_COUPLED = (
    "the loss is no plain mean of what each sample gives by itself. That is so with a contrastive or ratio "
    "loss, a layer that mixes samples, class weights, and padding that no ignored label marks"
)


class _Outcome(NamedTuple):
    """The gradient and the loss that some passes add up to."""

    gradient: Sequence[Tensor]
    loss: float

    def error(self, other: "_Outcome") -> float:
        """Return the distance between the two gradients, relative to this one."""
        pairs = zip(self.gradient, other.gradient, strict=True)
        distance = math.hypot(*(float((ours - theirs).double().norm()) for ours, theirs in pairs))
        size = math.hypot(*(float(tensor.double().norm()) for tensor in self.gradient))
        return distance / (size or distance or 1)

    def agrees_with(self, other: "_Outcome") -> bool:
        is_one_loss = math.isclose(self.loss, other.loss, rel_tol=_LOSS_TOLERANCE)
        return self.error(other) <= (_TOLERANCE if is_one_loss else _TOLERANCE_IF_LOSS_DIFFERS)


class _FreshPasses:
    """Makes passes, each of which starts from the model as it was built."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload = workload
        self.model = workload.build_model(seed)
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                module.dropout = 0.0
        self._attributes = workload.attributes_of(self.model)
        self._as_built = self._attributes.snapshot()
        self._buffers = Buffers.of(self.model, workload.architecture.writes_parameters)
        self._trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.in_eval_mode: set[nn.Module] = set()
        self.nbytes = sum(parameter.nbytes for parameter in self._trainable)

    def calm(self, batch: Batch) -> list[str]:
        """Put the modules that draw random numbers into eval mode, and no others. Return their kinds."""
        running: list[nn.Module] = []
        state = self._random_state()

        def blame() -> None:
            nonlocal state
            before, state = state, self._random_state()
            if running and state != before:
                self.in_eval_mode.add(running[-1])

        def enter(module: nn.Module, _: object) -> None:
            blame()
            running.append(module)

        def leave(*_: object) -> None:
            blame()
            running.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
            self.loss(batch)
        return sorted({type(module).__name__ for module in self.in_eval_mode})

    def _random_state(self) -> object:
        return random_states(), self.workload.device.random_state().tolist()

    def loss(self, batch: Batch) -> Tensor:
        self._attributes.restore(self._as_built)
        self._buffers.restore(self.model)
        for module in self.in_eval_mode:
            module.training = False
        targets = self.workload.objective.targets
        batch = self.workload.on_device(targets.with_finite_loss(batch) if targets else batch)
        return self.workload.loss(self.model, batch)

    def trial(self, batch: Batch) -> tuple[bool, int]:
        """Return whether a pass draws random numbers, and the bytes that it saves for its backward half."""
        saved: dict[int, int] = {}
        weights = {p.untyped_storage().data_ptr() for p in self.model.parameters() if is_dense(p)}

        def pack(tensor: Tensor) -> Tensor:
            if is_dense(tensor):
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        before = self._random_state()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            self.loss(batch)
        return before != self._random_state(), sum(saved[address] for address in saved.keys() - weights)

    def run(self, batches: Sequence[Batch], weights: Sequence[float]) -> _Outcome:
        self.model.zero_grad()
        total = 0.0
        for batch, weight in zip(batches, weights, strict=True):
            loss = self.loss(batch) * weight
            loss.backward()
            total += loss.item()
        return _Outcome(
            [p.new_zeros(()) if p.grad is None else p.grad.to_dense() for p in self._trainable], total
        )


def compare_with_whole_batch(workload: Workload, step: Step, seed: int) -> WholeBatch:
    """Return how much the step's split into micro-batches changes its gradient, and why.

    It computes in full precision, and without dropout, whose masks depend on the shape. Dropout stays off for
    good, so call this only in a child process.
    """
    _turn_off_dropout()
    passes = _FreshPasses(replace(workload, autocast=None), seed)
    first = workload.load(step.batches[0])
    draws, saved = passes.trial(first)
    calmed = passes.calm(first) if draws else []
    if draws and passes.trial(first)[0]:
        return WholeBatch(step.samples, None, "the model draws random numbers even in eval mode")
    inputs = sum(tensor.nbytes for tensor in tensors_in(first))
    if _HEADROOM * ((saved + inputs) * len(step.batches) + passes.nbytes) > workload.device.free_memory():
        return WholeBatch(step.samples, None, "it would not fit in memory")
    batch, collating_draws = workload.load_as_one(step.batches)
    samples = [len(micro_batch.indices) for micro_batch in step.batches]
    targets = workload.objective.targets
    if collating_draws and any(tensor.shape[:1] != (step.samples,) for tensor in tensors_in(batch)):
        return WholeBatch(step.samples, None, "the data set's collate_fn draws random numbers")
    parts = _rows_of(batch, samples) if collating_draws else list(map(workload.load, step.batches))
    weights = _shares(list(map(targets.count, parts)) if targets else samples)
    whole, split = passes.run([batch], [1 if any(weights) else 0]), passes.run(parts, weights)
    error = whole.error(split)
    if not math.isfinite(error):
        return WholeBatch(step.samples, None, "a gradient is not finite")
    reasons = []
    norms = {module for module in passes.model.modules() if is_batch_norm(module) and module.training}
    if norms and not whole.agrees_with(split):
        reasons.append("batch norm takes its statistics from each micro-batch")
        passes.in_eval_mode |= norms
        del whole, split
        whole, split = passes.run([batch], [1]), passes.run(parts, weights)
    if not whole.agrees_with(split):
        reasons.append(_other_reason(passes, whole, parts, samples))
    return WholeBatch(step.samples, error, ", and ".join(reasons) or None, calmed)


def _turn_off_dropout() -> None:
    """Patch dropout out. Eval mode would also turn off whatever else a model does only in training."""
    for kind in ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"):
        for name in (kind, f"{kind}_"):
            setattr(KERNELS, name, lambda inputs, *_: inputs)

    @around(F, "scaled_dot_product_attention")
    def _(original: Callable[..., Tensor], *arguments: Any, **named: Any) -> Tensor:
        if len(arguments) > 4:  # dropout_p is the fifth
            return original(*arguments[:4], 0.0, *arguments[5:], **named)
        return original(*arguments, **named | {"dropout_p": 0.0})


def _rows_of(batch: Batch, sizes: Sequence[int]) -> list[Batch]:
    """Split a collated batch, for a collate_fn that masks at random and would mask its parts otherwise."""
    return [mapped(lambda tensor, n=n: tensor.split(list(sizes))[n], batch) for n in range(len(sizes))]  # type: ignore[misc]


def _other_reason(
    passes: _FreshPasses, whole: _Outcome, parts: Sequence[Batch], samples: Sequence[int]
) -> str:
    """Return the reason whose weighting of the parts gives the whole batch's gradient."""
    labels = labels_in(parts[0])
    objective = passes.workload.objective
    suspects = [([1.0] * len(parts), "the loss is a sum, and micro-batches are averaged. Make it a mean")]
    if objective.targets:
        suspects.append((_shares(samples), "the loss is a mean over the samples. Use loss.weighting=samples"))
    elif labels is not None:
        for shifted in (False, True) if labels.dim() == 2 else (False,):
            shares = _shares(list(map(Targets(objective.ignore_index, shifted).count, parts)))
            suspects.append((shares, "the loss is a mean over the targets. Use loss.weighting=targets"))
    explaining = (reason for weights, reason in suspects if whole.agrees_with(passes.run(parts, weights)))
    return next(explaining, _COUPLED)


def _shares(counts: Sequence[int]) -> list[float]:
    return [count / max(1, sum(counts)) for count in counts]
