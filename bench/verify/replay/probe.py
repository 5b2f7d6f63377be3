"""Gathers each step's evidence from the engine, at little cost to the step.

Hooks see each gradient as the backward pass makes it. Hashes and checksums are only started during a step, so
that nothing waits for a GPU, and `complete` reads them later for many steps at once. If a step crosses the
barrier, its update is late: it comes in parts, during the next step's forward pass.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.harness.model_copy import Spill
from bench.harness.spec import TrainSpec
from bench.harness.workloads.plan import MicroBatch, Step
from bench.parallel.engine import Engine
from bench.probe.private.autograd import hook_tables
from bench.probe.private.modules import own_parameter
from bench.system.collectives import all_gather_object
from bench.system.tensors import dense_parts, fingerprint, gradient_hook_keys
from bench.system.tensors.buffers import named_buffers
from bench.system.tensors.updates import squared_norm
from bench.verify.bounds import Reduction
from bench.verify.elementwise import Gradient, Gradients
from bench.verify.evidence import GradientSums, Hashes, RunEvidence, Samples
from bench.verify.ledger import Doubt, Stage
from bench.verify.replay.digests import PendingHashes, joined, start_hashes, start_sums
from bench.verify.replay.exchange import LocalSum
from bench.verify.sketch import Vector

# A small gradient is kept, and summed when the clock has stopped, since a copy costs the step less.
# These are the most elements in one and in all. On a GPU all are kept, unless memory must be saved.
_KEEP_UP_TO = 1 << 18
_KEEP_IN_ALL = 1 << 20


class _Summands(NamedTuple):
    """The started sums of some trainable tensors' gradients or residuals."""

    indices: list[int]
    sums: Callable[[], Vector]
    weight: float  # of the micro-batch
    squares: Tensor | None  # where the rates depend on them, the squared norms to the schedule's very bit


@dataclass
class _StartedStep:
    """A step's evidence, and all that will complete it once it has been read."""

    evidence: RunEvidence
    buffers_before: PendingHashes
    weights: list[PendingHashes]  # as the last update left them. A late update adds them bucket by bucket
    weights_at_update: list[PendingHashes] = field(default_factory=list)
    buffers: PendingHashes | None = None
    gradients: list[PendingHashes] = field(default_factory=list)
    local: list[_Summands] = field(default_factory=list)
    # By part and tensor: the sum so far, where the model's own hooks change it after it is accumulated.
    rewritten: dict[tuple[int, int], _Summands] = field(default_factory=dict)
    old_residuals: list[_Summands] = field(default_factory=list)
    new_residuals: list[_Summands] = field(default_factory=list)
    delivered: list[_Summands] = field(default_factory=list)


class RunProbe:
    """The probe of one rank. Make it before the backend wraps the model."""

    def __init__(self, model: nn.Module, spec: TrainSpec, reduction: Reduction, follows_writes: bool) -> None:
        """Without `follows_writes` it does not look at what a step's passes do to the weights."""
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.sizes = {name: parameter.numel() for name, parameter in trainable.items()}
        self._model = model
        self._spec = spec
        self._reduction = reduction
        self._follows_writes = follows_writes
        self._initial_weights = start_hashes(dict(model.named_parameters()))()
        self._as_built = Spill(len(self._initial_weights))  # on rank 0, until it knows the others' shards
        if spec.sharding.shards_parameters and dist.get_rank() == 0:
            for index, parameter in enumerate(model.parameters()):
                self._as_built[index] = parameter
        self._unread: list[_StartedStep] = []
        self._late: _StartedStep | None = None  # a step whose gradients are still arriving
        self._is_in_step = self._is_filling = False
        self._kept: list[tuple[int, Tensor]] = []
        self._kept_back: list[_Summands] = []  # the residuals after the last exchange
        self._room = 0  # for further kept elements
        self._weight = 1.0  # of the micro-batch
        self._part = 0  # of the `LocalSum`
        self._awaited: set[str] = set()  # the weights that wait for a late update

        is_users = spec.workload.architecture.from_factory
        self._hookable = list(trainable.values()) if is_users else []
        self._rewritten = {name for name, p in trainable.items() if hook_tables(p).after_accumulation}
        # The keys of the model's own gradient hooks, and later those with ours and the backend's.
        self._models_hooks = gradient_hook_keys(self._hookable)
        self._all_hooks: set[int] = set()
        self._hooks = []
        self._may_have_buffers = is_users or bool(named_buffers(model))
        if self._may_have_buffers:
            # Through the class, since TorchScript hides the method. First, since a hook may move buffers.
            self._hooks.append(nn.Module.register_forward_pre_hook(model, self._see_buffers, prepend=True))

    def setup(self, engine: Engine) -> None:
        self._engine = engine
        self._starts = [span.start for span in engine.spans.gradients.values()]
        if engine.barrier.can_cross and not self._spec.workload.compiles:  # hooks would be compiled too
            self._hook_layers()
        if self._spec.sharding.shards_parameters:
            self._initial_weights = self._initial_shards()
        for index, name in enumerate(self.sizes):
            self._hooks.append(engine.register_gradient_hook(name, partial(self._see_gradient, index)))
            if name in self._rewritten:
                hook = partial(self._see_sum, index)
                self._hooks.append(engine.register_gradient_hook(name, hook, accumulated=True))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self, step: Step, is_replayed: bool, is_measured: bool) -> RunEvidence:
        """Return the step's evidence, which is whole only after `complete`.

        `is_measured` says that the step's memory is being measured, so that the probe should add none.
        """
        evidence = RunEvidence(step.index, epoch=step.epoch, is_replayed=is_replayed)
        evidence.initial_weights = None if step.index else self._initial_weights
        buffers = start_hashes(named_buffers(self._model) if self._may_have_buffers else {})
        self._step = _StartedStep(evidence, buffers, [self._start_settled(bool(self._late))])
        self._is_measured = is_measured
        self._saves_memory = self._spec.sharding.scatters or is_measured
        self._states: list[tuple[MicroBatch, Tensor]] = []  # the random state with which each pass began
        self._old_residuals: Gradient = self._engine.residuals()
        self._local: LocalSum | None = None
        if is_replayed:
            exchanges = len(self._spec.passes(step)) if self._spec.sharding.each_pass else 1
            self._local = LocalSum(len(self.sizes), self._reduction, self._saves_memory, exchanges)
            self._local.old_residuals = self._old_residuals
        self._all_hooks = self._all_hooks or gradient_hook_keys(self._hookable)
        self._is_in_step = True
        return evidence

    def before_forward(self, batch: MicroBatch) -> None:
        self._sum_what_was_kept()
        self._is_filling = batch.is_filler
        if batch.is_filler:
            return
        self._states.append((batch, self._spec.workload.device.random_state()))
        if self._local:
            self._local.begin_pass(batch)
        self._weight = batch.weight
        self._part = batch.position if self._reduction.exact else batch.rank

    def before_late_update(self, gradients: Gradients) -> None:
        assert self._late
        self._deliver(self._late, gradients)
        if self._follows_writes:
            self._late.weights_at_update.append(self._start_weights(gradients))
        self._awaited.difference_update(gradients)

    def after_late_update(self, names: Iterable[str]) -> None:
        if self._is_in_step:
            self._step.weights.append(self._start_weights(names))

    def after_late_updates(self) -> None:
        assert self._late
        self._unread.append(self._late)
        self._late = None

    def after_exchange(self, is_late: bool) -> LocalSum | None:
        """Return this process's own gradient, if the step is replayed. A late exchange has only begun."""
        step, evidence = self._step, self._step.evidence
        if self._follows_writes:
            step.weights_at_update.append(self._start_settled(is_late))
        for batch, state in self._states:
            evidence.samples.append(Samples(batch.rank, batch.indices.tolist(), batch.seed))
            evidence.random_states.append((batch.rank, fingerprint(state)))
        if evidence.random_states:
            now = fingerprint(self._spec.workload.device.random_state())
            evidence.uses_randomness = now != evidence.random_states[-1][1]
        if not self._models_hooks <= gradient_hook_keys(self._hookable) <= self._all_hooks:
            text = "the model had added or removed a hook on a parameter, which the checks cannot follow."
            doubt = Doubt(f"At step {evidence.step} {text}", waives=(Stage.LOCAL, Stage.EXCHANGE))
            evidence.doubts.append(doubt)
        self._sum_what_was_kept()
        # As the last step left them, so that a backend which loses them in between is found out.
        step.old_residuals = self._kept_back or self._start_sums(_present(self._old_residuals))
        step.new_residuals = self._kept_back = self._start_sums(_present(self._engine.residuals()))
        self._awaited = set(self.sizes) if is_late else set()
        if is_late:
            self._late = step
        else:
            self._deliver(step, self._engine.local_gradients())
            self._unread.append(step)
        self._is_in_step = False
        local, self._local = self._local, None
        return local

    def complete(self) -> None:
        """Read what the steps since the last call have started. This waits for a GPU."""
        for step in self._unread:
            evidence = step.evidence
            evidence.weights = joined(step.weights)()
            at_update = joined(step.weights_at_update)().items()
            evidence.changed_weights = {name: now for name, now in at_update if now != evidence.weights[name]}
            evidence.gradients = joined(step.gradients)()
            evidence.buffers_before = step.buffers_before()
            evidence.buffers = step.buffers() if step.buffers else None
            evidence.sums = self._read_sums(step)
        self._unread = []

    def _initial_shards(self) -> Hashes:
        """Hash this rank's shards of the weights that rank 0 built. All ranks must call it."""
        spans = self._engine.spans.parameters
        by_rank = all_gather_object([(span.start, span.stop) for span in spans.values()])
        hashes: list[Hashes] = [{} for _ in by_rank]
        for index, (name, whole) in enumerate(zip(spans, self._as_built, strict=True)):
            if whole is not None:
                for found, of_rank in zip(hashes, by_rank, strict=True):
                    found |= start_hashes({name: whole.view(-1)[slice(*of_rank[index])].clone()})()
        self._as_built = Spill(0)
        return dict(all_gather_object(hashes)[0][dist.get_rank()])

    def _start_weights(self, names: Iterable[str]) -> PendingHashes:
        weights = self._engine.local_parameters()
        return start_hashes({name: weights[name] for name in names})

    def _start_settled(self, is_late: bool) -> PendingHashes:
        """Hash the weights that do not wait for a late update. To read one that does would force it."""
        names = self._engine.spans.parameters
        return self._start_weights(name for name in names if not (is_late and name in self.sizes))

    def _deliver(self, step: _StartedStep, gradients: Gradients) -> None:
        step.delivered += self._start_sums(_present(map(gradients.get, self.sizes)), are_delivered=True)
        step.gradients.append(start_hashes(gradients))

    def _start_sums(
        self, tensors: Sequence[tuple[int, Tensor]], weight: float = 1, are_delivered: bool = False
    ) -> list[_Summands]:
        if not tensors:
            return []
        indices = [index for index, _ in tensors]
        values = [tensor for _, tensor in tensors]
        squares = torch.stack(list(map(squared_norm, values))) if self._spec.recipe.needs_norms else None
        are_shards = are_delivered and self._spec.sharding.scatters
        starts = [self._starts[index] for index in indices] if are_shards else ()
        return [_Summands(indices, start_sums(values, starts, with_norms=not are_delivered), weight, squares)]

    def _read_sums(self, step: _StartedStep) -> GradientSums:
        count = len(self.sizes)
        local, local_norms, local_squares = _added(step.local, count)
        rewritten, rewritten_norms, _ = _added(step.rewritten.values(), count)
        for index in {index for _, index in step.rewritten}:
            local[index] = rewritten[index]
            local_norms[index] += rewritten_norms[index]
        taken_in, old_norms, _ = _added(step.old_residuals, count)
        kept_back, new_norms, _ = _added(step.new_residuals, count)
        delivered, _, delivered_squares = _added(step.delivered, count)
        used = {index for summands in step.local for index in summands.indices}
        needs_norms = self._spec.recipe.needs_norms
        return GradientSums(
            used=[index in used for index in range(count)],
            local=[own + (old - new) for own, old, new in zip(local, taken_in, kept_back, strict=True)],
            local_norms=local_norms,
            residual_norms=[old + new for old, new in zip(old_norms, new_norms, strict=True)],
            delivered=delivered,
            local_squares=local_squares if needs_norms else [],
            delivered_squares=delivered_squares if needs_norms else [],
        )

    def _sum_what_was_kept(self) -> None:
        self._step.local += self._start_sums(self._kept, self._weight)
        self._kept = []
        self._room = 0 if self._is_measured else _KEEP_IN_ALL

    def _see_gradient(self, index: int, gradient: Tensor) -> None:
        if not self._is_in_step or self._is_filling:
            return
        size = dense_parts(gradient)[-1].numel()
        if size > min(_KEEP_UP_TO, self._room) and (gradient.is_cpu or self._saves_memory):
            self._step.local += self._start_sums([(index, gradient)], self._weight)
        else:
            self._room -= size
            self._kept.append((index, gradient))  # autograd copies a gradient that someone else holds
        if self._local:
            self._local.add(index, gradient)

    def _see_sum(self, index: int, gradient: Tensor) -> None:
        if self._is_in_step:
            (self._step.rewritten[self._part, index],) = self._start_sums([(index, gradient)])
            if self._local:
                self._local.replace(index, gradient)

    def _see_buffers(self, *_: object) -> None:
        if self._is_in_step and self._step.buffers is None:
            self._step.buffers = start_hashes(named_buffers(self._model))

    def _hook_layers(self) -> None:
        """Find the layers that return before their update, without relying on how the backend stops them."""

        def see(own: dict[str, nn.Parameter], uses_weight: bool, layer: nn.Module, *_: object) -> None:
            for key, parameter in own.items():
                name = names[parameter]
                # Under `functional_call` the layer holds another tensor.
                if name in self._awaited and own_parameter(layer, key) is parameter:
                    self._step.evidence.early_weights[name] = uses_weight and key == "weight"

        names = {parameter: name for name, parameter in self._model.named_parameters()}
        for layer in self._model.modules():
            own = {key: p for key, p in layer.named_parameters(recurse=False) if p.requires_grad}
            is_torchs = getattr(layer.forward, "__module__", "").startswith("torch.nn.")
            uses_weight = is_torchs and not list(layer.children()) and not isinstance(layer, nn.Identity)
            if own:
                self._hooks.append(nn.Module.register_forward_hook(layer, partial(see, own, uses_weight)))


def _added(terms: Iterable[_Summands], count: int) -> tuple[list[float], list[float], list[float]]:
    """Add up each tensor's checksums, its norms, and its squared norms without the micro-batches' weights."""
    checksums, norms, squares = ([0.0] * count for _ in range(3))
    for term in terms:
        for index, (checksum, squared) in zip(term.indices, term.sums().tolist(), strict=True):
            checksums[index] += checksum
            norms[index] += math.sqrt(squared)
        if term.squares is not None and term.weight:
            for index, squared in zip(term.indices, term.squares.tolist(), strict=True):
                squares[index] += squared / term.weight**2
    return checksums, norms, squares


def _present(tensors: Iterable[Tensor | None]) -> list[tuple[int, Tensor]]:
    return [(index, tensor) for index, tensor in enumerate(tensors) if tensor is not None]
