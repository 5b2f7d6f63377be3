"""Gathers a step's evidence from the engine. It reads nothing back from a GPU until asked."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.harness.spec import TrainSpec
from bench.harness.state.spill import Spill
from bench.harness.workloads.plan import MicroBatch, Step
from bench.parallel.engine import Engine
from bench.system.collectives import all_gather_object
from bench.system.tensors import gradient_hook_keys
from bench.system.tensors.buffers import named_buffers
from bench.system.tensors.fingerprints import fingerprint
from bench.system.tensors.norms import squared_norm
from bench.verify.bounds import Reduction
from bench.verify.digests import PendingHashes, Sums, joined, start_named_hashes, start_sums
from bench.verify.evidence import Evidence, GradientSums, Hashes, Samples
from bench.verify.harness.early_layers import EarlyLayers
from bench.verify.observations import Doubt, Stage
from bench.verify.replay.local_sum import LocalGradient, LocalSum

# A gradient of up to so many elements is kept, and summed when the clock has stopped: a copy costs the step
# less. So many are kept in all. On a GPU all are kept, unless the rank is to hold only shards.
_KEEP_UP_TO, _KEEP_IN_ALL = 1 << 18, 1 << 20


@dataclass(frozen=True)
class _Terms:
    """Some of the trainable tensors' gradients or residuals."""

    indices: list[int]
    sums: Sums
    weight: float = 1  # of the micro-batch; for residuals, their sign
    # Where the rates depend on them, the squared norms to the very bit that the schedule has.
    squares: Tensor | None = None


@dataclass
class _Pending:
    """What a step has started, and what completes its evidence once that has been read."""

    evidence: Evidence
    buffers_before: PendingHashes
    buffers: PendingHashes | None = None
    # As the last update left them, and as this step's finds them. A late update goes bucket by bucket.
    weights: list[PendingHashes] = field(default_factory=list)
    weights_at_update: list[PendingHashes] = field(default_factory=list)
    gradients: list[PendingHashes] = field(default_factory=list)
    local: list[_Terms] = field(default_factory=list)
    # By part and tensor: the sum so far, where the model's own hooks change it after it is accumulated.
    rewritten: dict[tuple[int, int], _Terms] = field(default_factory=dict)
    residuals: list[_Terms] = field(default_factory=list)
    delivered: list[_Terms] = field(default_factory=list)


class RunProbe:
    """Make it while the model is still plain."""

    def __init__(self, model: nn.Module, spec: TrainSpec, reduction: Reduction, follows_writes: bool) -> None:
        """Without `follows_writes` it does not look at what a step's passes do to the weights."""
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.sizes = {name: parameter.numel() for name, parameter in trainable.items()}
        self.old_residuals: Sequence[Tensor | None] = ()
        self._spec = spec
        self._reduction = reduction
        self._model = model
        self._initial_weights = start_named_hashes(dict(model.named_parameters()))()
        self._as_built = Spill(len(self._initial_weights))  # on rank 0, until it knows the others' shards
        if spec.sharding.shards_parameters and dist.get_rank() == 0:
            for index, parameter in enumerate(model.parameters()):
                self._as_built[index] = parameter
        self._follows_writes = follows_writes
        self._pending: list[_Pending] = []
        self._late: _Pending | None = None  # of a step whose gradients are still arriving
        self._early_layers: EarlyLayers | None = None
        # Of the step that is under way.
        self._step = _Pending(Evidence(-1), dict)
        self._is_in_step = self._is_filling = self._saves_memory = self._is_measured = False
        self._local: LocalSum | None = None
        self._kept: list[tuple[int, Tensor]] = []
        self._weight, self._part, self._room = 1.0, 0, 0
        self._states: list[tuple[MicroBatch, Tensor]] = []

        is_users = spec.workload.architecture.from_factory
        self._hookable = list(trainable.values()) if is_users else []
        self._rewritten = {name for name, p in trainable.items() if p._post_accumulate_grad_hooks}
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
        if engine.crossing and not self._spec.workload.compiles:  # a hook would change what is compiled
            self._early_layers = EarlyLayers(self._model)
            self._hooks += self._early_layers.hooks
        if self._spec.sharding.shards_parameters:
            self._initial_weights = self._initial_shards()
        for index, name in enumerate(self.sizes):
            self._hooks.append(engine.register_gradient_hook(name, partial(self._see_gradient, index)))
            if name in self._rewritten:
                hook = partial(self._see_sum, index)
                self._hooks.append(engine.register_gradient_hook(name, hook, accumulated=True))

    def _initial_shards(self) -> Hashes:
        """Collective. Of this rank's shards of the weights that rank 0 built."""
        spans = self._engine.spans.parameters
        by_rank = all_gather_object([(span.start, span.stop) for span in spans.values()])
        hashes: list[Hashes] = [{} for _ in by_rank]
        for index, (name, whole) in enumerate(zip(spans, self._as_built, strict=True)):
            if whole is not None:
                for found, of_rank in zip(hashes, by_rank, strict=True):
                    found |= start_named_hashes({name: whole.view(-1)[slice(*of_rank[index])].clone()})()
        self._as_built = Spill(0)
        return all_gather_object(hashes)[0][dist.get_rank()]  # type: ignore[no-any-return]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self, step: Step, keep_gradient: bool, is_measured: bool) -> Evidence:
        """The evidence is whole only after `complete`."""
        evidence = Evidence(step.index, epoch=step.epoch, is_replayed=keep_gradient)
        evidence.initial_weights = None if step.index else self._initial_weights
        buffers = start_named_hashes(named_buffers(self._model) if self._may_have_buffers else {})
        self._step = _Pending(evidence, buffers, weights=[self._start_settled(bool(self._late))])
        sharding = self._spec.sharding
        self._saves_memory, self._is_measured = sharding.scatters or is_measured, is_measured
        if keep_gradient:
            exchanges = len(self._spec.passes(step)) if sharding.each_pass else 1
            self._local = LocalSum(len(self.sizes), self._reduction.exact, self._saves_memory, exchanges)
        self._all_hooks = self._all_hooks or gradient_hook_keys(self._hookable)
        self._is_in_step, self.old_residuals = True, self._engine.residuals()
        return evidence

    def before_forward(self, batch: MicroBatch) -> None:
        self._sum_what_was_kept()
        self._is_filling = batch.is_filler
        if batch.is_filler:
            return
        self._states.append((batch, self._spec.workload.device.random_state()))
        part = batch.position if self._reduction.exact else batch.rank
        if self._local and part != self._part:
            self._local.end_part()
        self._weight, self._part = batch.weight, part

    def before_late_update(self, gradients: Mapping[str, Tensor | None]) -> None:
        assert self._late
        self._deliver(self._late, gradients)
        if self._follows_writes:
            self._late.weights_at_update.append(self._start_weights(gradients))
        if self._early_layers:
            self._early_layers.updated(gradients)

    def after_late_update(self, names: Iterable[str]) -> None:
        if self._is_in_step:
            self._step.weights.append(self._start_weights(names))

    def after_late_updates(self) -> None:
        assert self._late
        self._pending.append(self._late)
        self._late = None

    def after_exchange(self, is_late: bool) -> LocalGradient:
        """Returns this process's own gradient, if it was to be kept. A late exchange has only begun."""
        pending = self._step
        evidence = pending.evidence
        if self._follows_writes:
            pending.weights_at_update.append(self._start_settled(is_late))
        for batch, state in self._states:
            evidence.samples.append(Samples(batch.rank, batch.indices.tolist(), batch.seed))
            evidence.random_states.append((batch.rank, fingerprint(state)))
        if evidence.random_states:
            now = fingerprint(self._spec.workload.device.random_state())
            evidence.uses_randomness = now != evidence.random_states[-1][1]
        if not self._models_hooks <= gradient_hook_keys(self._hookable) <= self._all_hooks:
            text = "the model had added or removed a hook on a parameter, which the checks cannot follow."
            evidence.doubts.append(
                Doubt(f"At step {evidence.step} {text}", waives=(Stage.LOCAL, Stage.EXCHANGE))
            )
        self._sum_what_was_kept()
        for sign, residuals in ((1, self.old_residuals), (-1, self._engine.residuals())):
            pending.residuals += self._terms(_present(residuals), sign)
        if self._early_layers:
            evidence.early_weights = self._early_layers.found(is_late)
        if is_late:
            self._late = pending
        else:
            self._deliver(pending, self._engine.local_gradients())
            self._pending.append(pending)
        local = self._local.as_exchanged() if self._local else LocalGradient()
        self._is_in_step, self._states, self._local = False, [], None
        return local

    def complete(self) -> None:
        """Read what the steps since the last call have started. This waits for a GPU."""
        for pending in self._pending:
            evidence = pending.evidence
            evidence.weights = joined(pending.weights)()
            at_update = joined(pending.weights_at_update)().items()
            evidence.changed_weights = {name: now for name, now in at_update if now != evidence.weights[name]}
            evidence.gradients = joined(pending.gradients)()
            evidence.buffers_before = pending.buffers_before()
            evidence.buffers = pending.buffers() if pending.buffers else None
            evidence.sums = self._sums(pending)
        self._pending = []

    def _start_weights(self, names: Iterable[str]) -> PendingHashes:
        weights = self._engine.local_parameters()
        return start_named_hashes({name: weights[name] for name in names})

    def _start_settled(self, is_late: bool) -> PendingHashes:
        """Hash the weights that do not wait for a late update. To read one that does would force it."""
        return self._start_weights(
            n for n in self._engine.spans.parameters if not (is_late and n in self.sizes)
        )

    def _deliver(self, pending: _Pending, gradients: Mapping[str, Tensor | None]) -> None:
        present = _present(map(gradients.get, self.sizes))
        pending.delivered += self._terms(present, are_delivered=True)
        pending.gradients.append(start_named_hashes(gradients))

    def _sums(self, pending: _Pending) -> GradientSums:
        count = len(self.sizes)

        def added(
            terms: Sequence[_Terms], signed: bool = False
        ) -> tuple[list[float], list[float], list[float]]:
            """For each tensor: the checksums, the norms, and the unweighted squares, each added up."""
            checksums, norms, squares = ([0.0] * count for _ in range(3))
            for term in terms:
                for index, (checksum, squared) in zip(term.indices, term.sums().tolist(), strict=True):
                    checksums[index] += checksum * term.weight if signed else checksum
                    norms[index] += math.sqrt(squared)
                if term.squares is not None and term.weight:
                    for index, squared in zip(term.indices, term.squares.tolist(), strict=True):
                        squares[index] += squared / term.weight**2
            return checksums, norms, squares

        used = {index for terms in pending.local for index in terms.indices}
        local, local_norms, local_squares = added(pending.local)
        if pending.rewritten:
            checksums, norms, _ = added(list(pending.rewritten.values()))
            for index in {index for _, index in pending.rewritten}:
                local[index] = checksums[index]
                local_norms[index] += norms[index]
        residuals, residual_norms, _ = added(pending.residuals, signed=True)
        local = [gradient + residual for gradient, residual in zip(local, residuals, strict=True)]
        delivered, _, delivered_squares = added(pending.delivered)
        sums = GradientSums(
            [index in used for index in range(count)], local, local_norms, residual_norms, delivered
        )
        if self._spec.recipe.needs_norms:
            sums.local_squares, sums.delivered_squares = local_squares, delivered_squares
        return sums

    def _terms(
        self, tensors: Sequence[tuple[int, Tensor]], weight: float = 1, are_delivered: bool = False
    ) -> list[_Terms]:
        if not tensors:
            return []
        indices, values = [index for index, _ in tensors], [tensor for _, tensor in tensors]
        needs_norms = self._spec.recipe.needs_norms
        squares = torch.stack([squared_norm(tensor) for tensor in values]) if needs_norms else None
        are_shards = are_delivered and self._spec.sharding.scatters
        starts = [self._starts[index] for index in indices] if are_shards else ()
        return [_Terms(indices, start_sums(values, starts, with_norms=not are_delivered), weight, squares)]

    def _sum_what_was_kept(self) -> None:
        self._step.local += self._terms(self._kept, self._weight)
        self._kept, self._room = [], 0 if self._is_measured else _KEEP_IN_ALL

    def _see_gradient(self, index: int, gradient: Tensor) -> None:
        if not self._is_in_step or self._is_filling:
            return
        size = gradient.numel()
        if size > min(_KEEP_UP_TO, self._room) and (gradient.is_cpu or self._saves_memory):
            self._step.local += self._terms([(index, gradient)], self._weight)
        else:
            self._room -= size
            self._kept.append((index, gradient))  # autograd copies a gradient that someone else holds
        if self._local:
            self._local.add(index, gradient)

    def _see_sum(self, index: int, gradient: Tensor) -> None:
        if self._is_in_step:
            (self._step.rewritten[self._part, index],) = self._terms([(index, gradient)])
            if self._local:
                self._local.replace(index, gradient)

    def _see_buffers(self, *_: object) -> None:
        if self._is_in_step and (pending := self._step).buffers is None:
            pending.buffers = start_named_hashes(named_buffers(self._model))


def _present(tensors: Iterable[Tensor | None]) -> list[tuple[int, Tensor]]:
    return [(index, tensor) for index, tensor in enumerate(tensors) if tensor is not None]
