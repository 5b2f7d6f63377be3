"""The first step's gradient against that of one pass over all its samples.

The verdict holds a run to a reference that makes the same micro-batches. This says whether that split
itself changes what is learned.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from bench.records import WholeBatch
from bench.state.buffers import Buffers
from bench.state.tensors import is_dense
from bench.workloads.data import Batch, random_states, tensors_in
from bench.workloads.plan import Step
from bench.workloads.targets import Targets, labels_in
from bench.workloads.workload import Workload

# Other kernels may flip a ReLU, which moves the gradient but not the loss. So it takes both to see less.
_TOLERANCE, _TOLERANCE_IF_LOSS_DIFFERS, _LOSS_TOLERANCE = 1e-2, 1e-4, 1e-5
# A backward pass has temporary tensors besides those that were saved for it.
_HEADROOM = 3
_NORMS = nn.modules.batchnorm._BatchNorm


class _Outcome:
    def __init__(self, gradient: Sequence[Tensor], loss: float) -> None:
        self.gradient, self.loss = gradient, loss

    def error(self, other: "_Outcome") -> float:
        """Relative to its own gradient."""
        pairs = zip(self.gradient, other.gradient, strict=True)
        distance = math.hypot(*(float((ours - theirs).double().norm()) for ours, theirs in pairs))
        return distance and distance / (
            math.hypot(*(float(g.double().norm()) for g in self.gradient)) or distance
        )

    def agrees_with(self, other: "_Outcome") -> bool:
        is_one_loss = math.isclose(self.loss, other.loss, rel_tol=_LOSS_TOLERANCE)
        return self.error(other) <= (_TOLERANCE if is_one_loss else _TOLERANCE_IF_LOSS_DIFFERS)


class _Passes:
    """Each from the model as it was built."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload, self.model = workload, workload.build_model(seed)
        self._attributes = workload.attributes_of(self.model)
        self._as_built = self._attributes.snapshot()
        self._buffers = Buffers.of(self.model, workload.architecture.writes_parameters)
        self._trainable = [p for p in self.model.parameters() if p.requires_grad]
        self._modes: dict[nn.Module, bool] = {}
        self.nbytes = sum(parameter.nbytes for parameter in self._trainable)

    def set_modes(self, *, dropout: bool = True, norms: bool = True) -> None:
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN's has no backward pass in eval mode
                module.dropout *= dropout
            elif not (norms if isinstance(module, _NORMS) else dropout):
                self._modes[module] = False

    def loss(self, batch: Batch) -> Tensor:
        self._attributes.restore(self._as_built)
        self._buffers.restore(self.model)
        for module, mode in self._modes.items():
            module.training = mode
        targets = self.workload.objective.targets
        return self.workload.loss(
            self.model, self.workload.on_device(targets.with_finite_loss(batch) if targets else batch)
        )

    def trial(self, batch: Batch) -> tuple[bool, int]:
        """Whether a pass draws random numbers, and the bytes that it saves for its backward half."""
        saved: dict[int, int] = {}
        weights = {
            parameter.untyped_storage().data_ptr()
            for parameter in self.model.parameters()
            if is_dense(parameter)
        }

        def pack(tensor: Tensor) -> Tensor:
            if is_dense(tensor) and (storage := tensor.untyped_storage()).data_ptr() not in weights:
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        before = random_states(), self.workload.device.random_state().tolist()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            self.loss(batch)
        return before != (random_states(), self.workload.device.random_state().tolist()), sum(saved.values())

    def run(self, batches: Sequence[Batch], weights: Sequence[float]) -> _Outcome:
        self.model.zero_grad()
        total = 0.0
        for batch, weight in zip(batches, weights, strict=True):
            (loss := self.loss(batch) * weight).backward()
            total += loss.item()
        return _Outcome([p.new_zeros(()) if p.grad is None else p.grad for p in self._trainable], total)


def compare_with_whole_batch(workload: Workload, step: Step, seed: int) -> WholeBatch:
    """In full precision, and without dropout, whose masks depend on the batch's shape."""
    passes, first = _Passes(replace(workload, autocast=None), seed), workload.load(step.batches[0])
    draws, saved = passes.trial(first)
    if draws:
        passes.set_modes(dropout=False)
        if passes.trial(first)[0]:
            return WholeBatch(step.samples, None, "the model draws random numbers even in eval mode")
    inputs = sum(tensor.nbytes for tensor in tensors_in(first))
    if _HEADROOM * ((saved + inputs) * len(step.batches) + passes.nbytes) > workload.device.free_memory():
        return WholeBatch(step.samples, None, "it would not fit in memory")
    if (batch := workload.load_as_one(step.batches)) is None:
        return WholeBatch(step.samples, None, "the data set's collate_fn draws random numbers")
    parts, targets = [workload.load(micro_batch) for micro_batch in step.batches], workload.objective.targets
    weights = _shares(
        [targets.count(p) for p in parts] if targets else [len(b.indices) for b in step.batches]
    )
    whole, split = passes.run([batch], [1 if any(weights) else 0]), passes.run(parts, weights)
    if not math.isfinite(error := whole.error(split)):
        return WholeBatch(step.samples, None, "a gradient is not finite")
    if whole.agrees_with(split):
        return WholeBatch(step.samples, error)
    reasons = []
    if any(isinstance(module, _NORMS) and module.training for module in passes.model.modules()):
        reasons.append("batch norm takes its statistics from each micro-batch")
        passes.set_modes(norms=False)
        del whole, split
        whole, split = passes.run([batch], [1]), passes.run(parts, weights)
    if not whole.agrees_with(split):
        reasons.append(_other_reason(passes, whole, parts))
    return WholeBatch(step.samples, error, ", and ".join(reasons))


def _other_reason(passes: _Passes, whole: _Outcome, parts: Sequence[Batch]) -> str:
    if whole.agrees_with(passes.run(parts, [1] * len(parts))):
        return "the loss is a sum, and micro-batches are averaged. Make it a mean"
    labels, objective = labels_in(parts[0]), passes.workload.objective
    if labels is not None and not objective.targets:
        for shifted in (False, True)[: 1 + (labels.dim() == 2)]:
            counts = list(map(Targets(objective.ignore_index, shifted).count, parts))
            if whole.agrees_with(passes.run(parts, _shares(counts))):
                return "micro-batches are weighed by their samples, not targets. Use loss.weighting=targets"
    return (
        "the loss is no plain mean of what each sample gives by itself. That is so with a contrastive or "
        "ratio loss, with class weights, and with padding that changes the result or that loss.ignore_index "
        "does not name"
    )


def _shares(counts: Sequence[int]) -> list[float]:
    return [count / max(1, sum(counts)) for count in counts]
