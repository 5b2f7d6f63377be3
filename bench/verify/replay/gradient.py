"""A step's local gradient, computed again by a plain loop from the run's own weights."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.errors import format_error
from bench.harness.rank_state import RankState
from bench.harness.spec import TrainSpec
from bench.harness.state.attributes import Snapshot
from bench.harness.state.model_copy import ModelCopy
from bench.harness.state.spill import tensor_list
from bench.harness.workloads.plan import MicroBatch, Step
from bench.records import Cause
from bench.system.collectives import broadcast_from_rank0, shared_counts
from bench.system.gpus import is_strictly_deterministic
from bench.system.tensors import flatten, is_dense
from bench.system.tensors.buffers import Buffers, named_buffers
from bench.system.tensors.fingerprints import by_name, differing, fingerprints
from bench.verify.bounds import unit_roundoff
from bench.verify.observations import Stage, Violation
from bench.verify.replay.local_sum import Gradient, LocalSum

# Where replays differ from each other, the run may differ from them by this many times as much.
NOISE_MARGIN = 8
# If that allows more than this share of the gradient, the step says nothing. A rounding that
# flips one ReLU can take over a thousandth.
_MOST_ALLOWED_SHARE, _MOST_ALLOWED_SHARE_ON_CPUS = 0.1, 0.01
_NOISE_REPLAYS = 3
_FLOOR_ROUNDINGS = 64
# A suspected mistake is named if replaying it accounts for all but this share of the difference.
_UNEXPLAINED_SHARE = 0.01


class GradientReplay:
    """Make it while the model is still plain."""

    def __init__(self, model: nn.Module, state: RankState, spec: TrainSpec) -> None:
        self._model = model
        self._state = state
        self._spec = spec
        self._workload = spec.workload
        self._ranks = spec.ranks
        is_paged, self._on_disk = spec.sharding.shards_parameters, spec.sharding.scatters
        self._copy = ModelCopy(
            model, state.attributes, spec.workload, spec.config.seed, is_paged, compiled=True
        )
        self.model = self._copy.model
        self._named = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._weights = tensor_list(len(list(model.parameters())), is_paged)
        # As the step begins.
        self._buffers = Buffers({}, {}, [])
        self._attributes: Mapping[int, Snapshot] = {}
        self._counts: list[int] = []  # each micro-batch's samples or targets, by its position
        self._loss_scale = 1.0
        # As its passes should leave them.
        self._buffers_at_end: dict[str, int] = {}
        self._expected: list[int | None] = []
        self.weights_at_end: dict[str, int] = {}
        self.always_bit_equal = True
        self.doubt: str | None = None  # why the last step could not be held against its replay

    def begin(self, step: Step, loss_scale: float) -> None:
        """Collective, before the step."""
        self._attributes, self._counts, self._loss_scale = (
            self._state.by_rank(),
            self._count(step),
            loss_scale,
        )
        self._buffers = Buffers.of(self._model, self._workload.architecture.writes_parameters)
        flat, write_back = flatten(filter(is_dense, self._buffers.values.values()))
        if len(flat):
            write_back(broadcast_from_rank0(flat.cpu()))

    def run(self, step: Step, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Best before the step, when the model holds no gradient, so that the replay needs no more memory."""
        for index, (_, weight) in enumerate(weights):
            self._weights[index] = weight.to(self._workload.device.name)
        try:
            self._expected, self.doubt = fingerprints(self._gradient(step, self._weight)), None
        except Exception as error:  # if the fault is the model's, its own pass is about to raise too
            self._expected, self.doubt = [], f"the replay raised {format_error(error).rstrip('.')}."
        self._buffers_at_end = by_name(named_buffers(self._copy.model))
        self.weights_at_end = (
            {} if self._spec.sharding.scatters else by_name(dict(self.model.named_parameters()))
        )

    def check(self, step: Step, observed: Gradient) -> Violation | None:
        """After the step's backward passes and before its update."""
        if fingerprints(observed) == self._expected:
            return None
        self.always_bit_equal = False
        if self.doubt:
            return None
        replayed = self._gradient(step, self._weight)
        noise = [0.0] * len(replayed)
        for number in range(_NOISE_REPLAYS):
            with nullcontext() if number else self._rounding_otherwise():
                noise = list(map(max, noise, _distances(replayed, self._gradient(step, self._weight))))
        on_cpu = self._workload.device.name == "cpu"
        most = _MOST_ALLOWED_SHARE_ON_CPUS if on_cpu else _MOST_ALLOWED_SHARE
        if NOISE_MARGIN * math.hypot(*noise) > most * _norm(replayed):
            self.doubt = (
                "the same samples and seed gave another gradient each time. Look for state or randomness "
                "that no seed fixes."
            )
            return None
        errors, (floors, wider) = _distances(observed, replayed), self._floors(replayed)
        wrong = [n for n, error in enumerate(errors) if not error <= max(NOISE_MARGIN * noise[n], floors[n])]
        if wrong and not math.isfinite(_norm(replayed)) and math.isfinite(_norm(observed)):
            self.doubt = "the replay's gradient was not finite, though the run's was."
        if not math.isfinite(_norm(replayed)):
            return None
        if not wrong:
            return self._hidden_mistake(step, observed, replayed, errors)
        may_vary = any(noise) or not (on_cpu or is_strictly_deterministic())
        if may_vary and all(errors[index] <= wider[index] for index in wrong):
            self.doubt = (
                f"the gradient of {list(self._named)[wrong[0]]} differed from its replay, but is so small "
                "that kernels which vary may be the cause."
            )
            return None
        found = self._explain(step, observed, replayed, list(self._named)[wrong[0]])
        is_slight = math.hypot(*errors) <= most * _norm(replayed)
        if self._workload.compiles and is_slight and found.cause == Cause.LOCAL_GRADIENT:
            self.doubt = (
                "the gradient differed slightly from its replay, as other compiled kernels may make it."
            )
            return None
        return found

    def _hidden_mistake(
        self, step: Step, observed: Gradient, replayed: Gradient, errors: list[float]
    ) -> Violation | None:
        """Look for a known mistake in a difference that is small enough for a shorter format's rounding.

        Rounding is random, so no replay of a mistake would account for nearly all of it.
        """
        if math.hypot(*errors) <= _FLOOR_ROUNDINGS * unit_roundoff(self._workload.dtype) * _norm(replayed):
            return None
        found = self._explain(step, observed, replayed, list(self._named)[errors.index(max(errors))])
        return None if found.cause == Cause.LOCAL_GRADIENT else found

    @contextmanager
    def _rounding_otherwise(self) -> Iterator[None]:
        """In the ways in which the run may rightly differ from a replay, to see how much they can matter."""
        with ExitStack() as stack:
            if self._workload.compiles:  # it may have chosen other kernels for the run
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._spec.sharding.shards_parameters:
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(_through_views))
            yield

    def _floors(self, replayed: Gradient) -> tuple[list[float], list[float]]:
        """A kernel may vary only now and then, and so in none of the replays. First by each tensor's norm.

        Then by its share of the whole: so rounds one whose terms cancel, such as a bias before batch norm.
        """
        share = _FLOOR_ROUNDINGS * unit_roundoff(self._workload.dtype)
        is_regrouped, on_gpu = self._spec.sharding.shards_parameters, self._workload.device.name == "cuda"
        if (self._workload.autocast and (on_gpu or is_regrouped)) or (self._spec.config.tf32 and on_gpu):
            # Its products are coarser. TF32 has as many digits as float16.
            share = max(share, unit_roundoff(self._workload.autocast or torch.float16))
        sizes = [parameter.numel() for parameter in self._named.values()]
        norms = _distances(replayed, [None] * len(replayed))
        typical = math.hypot(*norms) / math.sqrt(sum(sizes))
        floors, wider = (
            [share * norm for norm in norms],
            [share * typical * math.sqrt(size) for size in sizes],
        )
        return list(map(max, floors, wider)) if is_regrouped else floors, wider

    def _explain(self, step: Step, observed: Gradient, replayed: Gradient, name: str) -> Violation:
        rank = self._ranks[0]

        def violation(cause: Cause, seen: str, remedy: str, **figures: float) -> Violation:
            return Violation(
                Stage.LOCAL, cause, step.index, rank, name, f"rank {rank}'s {seen}", remedy, figures
            )

        tolerance = _UNEXPLAINED_SHARE * math.hypot(*_distances(observed, replayed))

        def explains(weigh: Callable[[MicroBatch], float]) -> bool:
            return math.hypot(*_distances(observed, self._gradient(step, weigh))) <= tolerance

        own, divisor = step.micro_batches(range(rank, rank + 1)), self._spec.plan.divisor
        has, total = sum(self._counts[batch.position] for batch in own), sum(self._counts)
        samples = sum(len(batch.indices) for batch in own)
        by_targets = [self._counts[b.position] * step.samples != len(b.indices) * total for b in own]
        if any(by_targets) and explains(lambda batch: len(batch.indices) * divisor / step.samples):
            return violation(
                Cause.UNEQUAL_WEIGHTING,
                f"micro-batches are weighted by their {samples} of the step's {step.samples} samples, though "
                f"they have {has} of its {total} targets.",
                "Weight each micro-batch's loss by the targets that count.",
                targets=has,
                step_targets=total,
            )
        counts, batches = Counter[int](), Counter(batch.rank for batch in step.batches)
        for batch in step.batches:
            counts[batch.rank] += self._counts[batch.position]
        share, unit = divisor / self._spec.plan.world_size, "samples" if total == step.samples else "targets"
        if explains(
            lambda batch: share * self._counts[batch.position] / max(1, counts[batch.rank])
        ) or explains(lambda batch: share / batches[batch.rank]):
            return violation(
                Cause.UNEQUAL_WEIGHTING,
                f"gradient is weighted as if all ranks had equal {unit}, though it has {has} of the step's "
                f"{total}: a mean of means.",
                f"Weight each micro-batch's loss by its {unit}.",
                **{unit: has, f"step_{unit}": total},
            )
        pairs = ((a, b) for a, b in zip(observed, replayed, strict=True) if a is not None and b is not None)
        if size := _norm(replayed):
            factor = sum(float((a.double() * b).sum()) for a, b in pairs) / size**2
            scaled = (None if tensor is None else tensor * factor for tensor in replayed)
            if math.hypot(*_distances(observed, scaled)) <= tolerance:
                seen = f"own gradient is {factor:.4g} times the replayed one."
                return violation(Cause.GRADIENT_SCALE, seen, "Look at how the loss is scaled.", factor=factor)
        return violation(
            Cause.LOCAL_GRADIENT,
            f"own gradient of {name} is not what its samples give from its weights.",
            "Look at the inputs, the loss, and anything that changes gradients in the backward pass.",
        )

    def check_buffers(self, step: Step) -> Violation | None:
        if 0 not in self._ranks or not self.always_bit_equal:
            return None
        if not (names := differing(by_name(named_buffers(self._model)), self._buffers_at_end)):
            return None
        seen = f"rank 0's {names[0]} is not what its forward passes leave."
        remedy = "Something else writes to the buffers; only rank 0's should be broadcast."
        return Violation(Stage.BUFFERS, Cause.BUFFERS_DIFFER, step.index, 0, names[0], seen, remedy)

    def _count(self, step: Step) -> list[int]:
        """Collective."""
        if not (targets := self._workload.objective.targets):
            return [len(batch.indices) for batch in sorted(step.batches, key=lambda batch: batch.position)]
        own = {b.position: targets.count(self._workload.load(b)) for b in step.micro_batches(self._ranks)}
        return shared_counts(own, len(step.batches))

    def _weight(self, batch: MicroBatch) -> float:
        return self._counts[batch.position] * self._spec.plan.divisor / max(1, sum(self._counts))

    def _gradient(self, step: Step, weigh: Callable[[MicroBatch], float]) -> Gradient:
        """It leaves the copy with the buffers of the first rank's passes, or of an exact step's first."""
        workload, exact, copy = self._workload, self._spec.config.reduction == "exact", self._copy
        batches, kept = step.micro_batches(self._ranks), None
        local = LocalSum(len(self._named), exact, self._on_disk)

        def take(index: int, parameter: Tensor) -> None:
            if parameter.grad is not None:
                local.add(index, parameter.grad)
                parameter.grad = None

        with copy.with_weights(self._weights), ExitStack() as hooks:
            for index, parameter in enumerate(self._named.values() if self._on_disk else ()):
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, index)))
            copy.load(self._buffers, self._attributes[self._ranks[0]])
            for batch, following in zip(batches, [*batches[1:], None], strict=False):
                tensors, targets = workload.load(batch), workload.objective.targets
                tensors = workload.on_device(targets.with_finite_loss(tensors) if targets else tensors)
                workload.seed(batch.seed)
                (workload.loss(copy.model, tensors) * (weigh(batch) * self._loss_scale)).backward()
                if not (exact or batch.is_last):
                    continue
                for index, parameter in enumerate(self._named.values()):
                    take(index, parameter)
                local.end_part()
                if following:
                    kept = kept or Buffers.of(copy.model, workload.architecture.writes_parameters)
                    copy.load(self._buffers, self._attributes[following.rank])
            if kept:
                kept.restore(copy.model)
        return local.total()


def _through_views(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """FSDP and DeepSpeed put a node of their own on a module's inputs, which regroups the gradients' sums."""
    return tuple(x.view_as(x) if type(x) is Tensor and x.requires_grad and is_dense(x) else x for x in inputs)


def _norm(gradient: Gradient) -> float:
    return math.hypot(*_distances(gradient, [None] * len(gradient)))


def _distances(left: Gradient, right: Iterable[Tensor | None]) -> list[float]:
    zero = torch.zeros(())
    return [
        float(((zero if a is None else a).double() - (zero if b is None else b)).norm())
        for a, b in zip(left, right, strict=True)
    ]
