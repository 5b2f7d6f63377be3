"""Computes a step's local gradient again, by a plain loop on a copy of the model with the run's own weights.

Usually the two agree in every bit. If they do not, the replay is repeated to measure how much the kernels
vary, and the run may differ by a margin over that.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.errors import format_error
from bench.harness.model_copy import ModelCopy, tensor_list
from bench.harness.rank_state import RankState
from bench.harness.spec import TrainSpec
from bench.harness.workloads.plan import Step
from bench.records import Cause
from bench.system.collectives import broadcast_from_rank0, shared_counts
from bench.system.gpus import is_strictly_deterministic
from bench.system.tensors import by_name, differing, fingerprints, flatten, is_dense
from bench.system.tensors.buffers import Buffers, named_buffers
from bench.verify.bounds import Reduction, unit_roundoff
from bench.verify.causes.local import LocalPasses, Weighting, distances
from bench.verify.elementwise import Gradient
from bench.verify.evidence import Hashes
from bench.verify.ledger import Doubt, Stage, Violation
from bench.verify.replay.digests import start_hashes
from bench.verify.replay.exchange import LocalSum

_NOISE_REPLAYS = 3
# Where replays differ from each other, the run may differ from them by this many times as much.
_NOISE_MARGIN = 8
# If that allows more than this share of the gradient, the step says nothing. A rounding that flips one ReLU
# can take over a thousandth.
_MOST_ALLOWED_ON_CPUS = 0.01
_MOST_ALLOWED_ON_GPUS = 0.1
_FLOOR_ROUNDINGS = 64


class GradientReplay:
    """Replays this process's passes of a step. Make it before the backend wraps the model."""

    def __init__(self, model: nn.Module, state: RankState, spec: TrainSpec, reduction: Reduction) -> None:
        self._reduction = reduction
        self._model = model
        self._state = state
        self._spec = spec
        self._workload = spec.workload
        is_paged = spec.sharding.shards_parameters
        self._copy = ModelCopy(
            model, state.attributes, spec.workload, spec.config.seed, is_paged, compiled=True
        )
        self.model = self._copy.model
        self._named = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.always_bit_equal = True

        self._weights = tensor_list(len(list(model.parameters())), is_paged)
        # These say what the step's passes should leave, unless there is a doubt.
        self._expected: list[int | None] = []
        self._buffers_at_end: Hashes = {}
        self.weights_at_end: Hashes = {}
        self.doubt: Doubt | None = None

    def begin(self, step: Step, loss_scale: float) -> None:
        """Note how the step begins, with the buffers that it must have. All ranks must call it."""
        self._step = step
        self._attributes = self._state.by_rank()
        self._passes = LocalPasses(self._spec.plan, step, self._spec.ranks, self._count())
        self._loss_scale = loss_scale
        self.take_buffers()
        flat, write_back = flatten(filter(is_dense, self._buffers.values.values()))
        if len(flat) and self._spec.shares_buffers(step.index):
            write_back(broadcast_from_rank0(flat.cpu()))

    def take_buffers(self) -> None:
        """Have the replay begin with the model's buffers as they are now."""
        self._buffers = Buffers.of(self._model, self._workload.architecture.writes_parameters)

    def run(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Make the replay. That takes least memory before the step, while the model holds no gradient."""
        for index, (_, weight) in enumerate(weights):
            self._weights[index] = weight.to(self._workload.device.name)
        self._expected = []
        self.doubt = None
        try:
            self._expected = fingerprints(self._passes_gradient())
        except Exception as error:  # if the fault is the model's, its own pass is about to raise too
            self.doubt = self._doubt(f"the replay raised {format_error(error).rstrip('.')}.")
        self._buffers_at_end = by_name(named_buffers(self.model))
        if not self._spec.sharding.scatters:
            self.weights_at_end = start_hashes(dict(self.model.named_parameters()))()

    def check(self, observed: Gradient) -> Violation | None:
        """Hold the run's gradient against the replay's. If that cannot be done, `doubt` says why."""
        if fingerprints(observed) == self._expected:
            return None
        self.always_bit_equal = False
        found = self.doubt or self._compare(self._dense(observed))
        if isinstance(found, Doubt):
            self.doubt = found
            return None
        return found

    def check_buffers(self) -> Violation | None:
        """Hold rank 0's buffers against the replay's, as long as its kernels have given the same bits."""
        if 0 not in self._spec.ranks or not self.always_bit_equal:
            return None
        names = differing(by_name(named_buffers(self._model)), self._buffers_at_end)
        if not names:
            return None
        seen = f"rank 0's {names[0]} is not what its forward passes leave."
        remedy = "Something else writes to the buffers; only rank 0's should be broadcast."
        return Violation(Stage.BUFFERS, Cause.BUFFERS_DIFFER, self._step.index, 0, names[0], seen, remedy)

    def _compare(self, observed: Gradient) -> Violation | Doubt | None:
        """Judge a gradient whose bits are not the replay's."""
        replayed = self._gradient()
        size = math.hypot(*_norms(replayed))
        if not math.isfinite(size):  # if both have overflowed, the rules on checksums say what follows
            doubt = self._doubt("the replay's gradient was not finite, though the run's was.")
            return doubt if math.isfinite(math.hypot(*_norms(observed))) else None
        noise = self._noise(replayed)
        on_cpu = self._workload.device.name == "cpu"
        most_allowed = (_MOST_ALLOWED_ON_CPUS if on_cpu else _MOST_ALLOWED_ON_GPUS) * size
        if _NOISE_MARGIN * math.hypot(*noise) > most_allowed:
            remedy = "Look for state or randomness that no seed fixes."
            return self._doubt(f"the same samples and seed gave another gradient each time. {remedy}")

        names = list(self._named)
        errors = distances(observed, replayed)
        floors, wider = self._floors(replayed)
        wrong = [n for n, error in enumerate(errors) if not error <= max(_NOISE_MARGIN * noise[n], floors[n])]
        if not wrong:
            if math.hypot(*errors) <= _FLOOR_ROUNDINGS * unit_roundoff(self._workload.dtype) * size:
                return None
            # A shorter format's rounding may hide a known mistake. Rounding is random, so no replay of a
            # mistake would account for nearly all of it.
            worst = names[errors.index(max(errors))]
            found = self._passes.diagnose(worst, observed, replayed, self._gradient)
            return None if found.cause == Cause.LOCAL_GRADIENT else found
        may_vary = any(noise) or not (on_cpu or is_strictly_deterministic())
        if may_vary and all(errors[index] <= wider[index] for index in wrong):
            excuse = "is so small that kernels which vary may be the cause"
            return self._doubt(f"the gradient of {names[wrong[0]]} differed from its replay, but {excuse}.")
        found = self._passes.diagnose(names[wrong[0]], observed, replayed, self._gradient)
        is_slight = math.hypot(*errors) <= most_allowed
        if self._workload.compiles and is_slight and found.cause == Cause.LOCAL_GRADIENT:
            excuse = "as other compiled kernels may make it"
            return self._doubt(f"the gradient differed slightly from its replay, {excuse}.")
        return found

    def _doubt(self, reason: str) -> Doubt:
        return Doubt(f"At step {self._step.index} {reason}", waives=(Stage.LOCAL,))

    def _noise(self, replayed: Gradient) -> list[float]:
        """Return the most by which further replays differ from the first, in each tensor."""
        with ExitStack() as stack:  # one of them rounds in the other ways in which the run rightly may
            if self._workload.compiles:  # it may have chosen other kernels for the run
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._spec.sharding.shards_parameters:
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(_through_views))
            trials = [distances(replayed, self._gradient())]
        trials += [distances(replayed, self._gradient()) for _ in range(_NOISE_REPLAYS - 1)]
        return [max(0.0, *of_tensor) for of_tensor in zip(*trials, strict=True)]  # NaN never comes out

    def _floors(self, replayed: Gradient) -> tuple[list[float], list[float]]:
        """Return two least tolerances for each tensor, since a kernel may vary in none of the replays.

        The first goes by the tensor's own norm. The second goes by its share of the whole gradient, which is
        how a tensor rounds whose terms cancel, such as a bias before batch norm.
        """
        share = _FLOOR_ROUNDINGS * unit_roundoff(self._workload.dtype)
        is_regrouped = self._spec.sharding.shards_parameters
        on_gpu = self._workload.device.name == "cuda"
        if (self._workload.autocast and (on_gpu or is_regrouped)) or (self._spec.config.tf32 and on_gpu):
            # Its products are coarser. TF32 has as many digits as float16.
            share = max(share, unit_roundoff(self._workload.autocast or torch.float16))
        sizes = [parameter.numel() for parameter in self._named.values()]
        norms = _norms(replayed)
        typical = math.hypot(*norms) / math.sqrt(sum(sizes))
        floors = [share * norm for norm in norms]
        wider = [share * typical * math.sqrt(size) for size in sizes]
        return list(map(max, floors, wider)) if is_regrouped else floors, wider

    def _count(self) -> list[int]:
        """Return each micro-batch's samples or targets. Each rank counts the targets of its own."""
        step, targets = self._step, self._workload.objective.targets
        if not targets:
            return [len(batch.indices) for batch in sorted(step.batches, key=lambda batch: batch.position)]
        own = {
            b.position: targets.count(self._workload.load(b)) for b in step.micro_batches(self._spec.ranks)
        }
        return shared_counts(own, len(step.batches))

    def _gradient(self, weighting: Weighting | None = None) -> Gradient:
        return self._dense(self._passes_gradient(weighting))

    def _dense(self, gradient: Gradient) -> Gradient:
        """Return a gradient in the form in which distances can be taken."""
        if self._spec.sharding.scatters:  # then none is sparse, and they must stay on the disk
            return gradient
        return [None if tensor is None else tensor.to_dense() for tensor in gradient]

    def _passes_gradient(self, weighting: Weighting | None = None) -> Gradient:
        """Make the passes. The copy keeps the buffers of the first rank's, or of an exact step's first."""
        weighting = weighting or self._passes.weight
        workload, copy = self._workload, self._copy
        on_disk = self._spec.sharding.scatters
        batches = self._step.micro_batches(self._spec.ranks)
        local = LocalSum(len(self._named), self._reduction, on_disk)
        kept = None

        def take(index: int, parameter: Tensor) -> None:
            if parameter.grad is not None:
                local.add(index, parameter.grad)
                parameter.grad = None

        with copy.with_weights(self._weights), ExitStack() as hooks:
            for index, parameter in enumerate(self._named.values() if on_disk else ()):
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, index)))
            copy.load(self._buffers, self._attributes[self._spec.ranks[0]])
            for batch, following in zip(batches, [*batches[1:], None], strict=False):
                tensors, targets = workload.load(batch), workload.objective.targets
                tensors = workload.on_device(targets.with_finite_loss(tensors) if targets else tensors)
                workload.seed(batch.seed)
                local.begin_pass(batch)
                (workload.loss(copy.model, tensors) * (weighting(batch) * self._loss_scale)).backward()
                if not (self._reduction.exact or batch.is_last):
                    continue
                for index, parameter in enumerate(self._named.values()):
                    take(index, parameter)
                if following:
                    kept = kept or Buffers.of(copy.model, workload.architecture.writes_parameters)
                    copy.load(self._buffers, self._attributes[following.rank])
            if kept:
                kept.restore(copy.model)
        return local.total()


def _through_views(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """Put a node on a module's inputs, as FSDP and DeepSpeed do. That regroups the gradients' sums."""
    return tuple(x.view_as(x) if type(x) is Tensor and x.requires_grad and is_dense(x) else x for x in inputs)


def _norms(gradient: Gradient) -> list[float]:
    return distances(gradient, [None] * len(gradient))
