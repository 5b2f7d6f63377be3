"""Gathers a step's evidence from hooks on the model. It reads nothing back from a GPU until asked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from bench.state.buffers import named_buffers
from bench.training.norms import squared_norm
from bench.verify.digests import Hashes, Sums, start_hashes, start_sums
from bench.verify.evidence import Drawn, Evidence, Stage
from bench.verify.fingerprints import fingerprint
from bench.verify.local_sum import LocalSum
from bench.verify.reference import Reference
from bench.verify.traffic import Traffic
from bench.workloads.plan import MicroBatch, Step

Residuals = Callable[[], Sequence[Tensor | None]]
# On the CPU, a gradient up to this size is kept for later: summing it would cost the step more.
_KEEP_UP_TO = 1 << 15
_CONNECTIONS_SETTLE_BY_STEP = 2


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
    weights: Hashes
    buffers: Hashes
    buffer_names: list[str]
    buffers_in_forward: Hashes | None = None
    names_in_forward: list[str] = field(default_factory=list)
    local: list[_Terms] = field(default_factory=list)
    # By part and tensor: the sum so far, where the model's own hooks change it after it is accumulated.
    rewritten: dict[tuple[int, int], _Terms] = field(default_factory=dict)
    residuals: list[_Terms] = field(default_factory=list)
    delivered: list[_Terms] = field(default_factory=list)
    delivered_hashes: Hashes = list


class Recorder:
    """Its hooks see each gradient before autograd accumulates it or a backend can."""

    def __init__(self, model: nn.Module, reference: Reference) -> None:
        self.named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.residuals: Residuals = tuple
        self.residuals_before: Sequence[Tensor | None] = ()
        self._reference = reference
        self._model = model
        self._parameters = list(model.parameters())
        self._as_built = start_hashes(self._parameters)()
        self._traffic = Traffic()
        self._sent_before: int | None = None
        self._pending: list[_Pending] = []
        self._names_given: tuple[list[str], list[str]] = ([], [])
        # Of the step that is under way.
        self._is_in_step = False
        self._local: LocalSum | None = None
        self._kept: list[tuple[int, Tensor]] = []
        self._weight, self._part = 1.0, 0
        self._states: list[tuple[MicroBatch, Tensor]] = []

        # The keys of the model's own gradient hooks, and later those with ours and the backend's.
        self._models_hooks = self._gradient_hooks()
        self._all_hooks: set[int] = set()
        self._hooks = []
        for index, parameter in enumerate(self.named.values()):
            self._hooks.append(parameter.register_hook(partial(self._see_gradient, index)))
            if parameter._post_accumulate_grad_hooks:
                self._hooks.append(
                    parameter.register_post_accumulate_grad_hook(partial(self._see_sum, index))
                )
        self._may_have_buffers = bool(named_buffers(model)) or reference.workload.architecture.from_factory
        if self._may_have_buffers:
            # Through the class, since TorchScript hides the method. First, since a hook may move buffers.
            self._hooks.append(nn.Module.register_forward_pre_hook(model, self._see_buffers, prepend=True))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._traffic.close()

    def begin(self, step: Step, keep_gradient: bool) -> Evidence:
        """The evidence is whole only after `complete`."""
        evidence = Evidence(step.index, step.epoch, weights_as_built=None if step.index else self._as_built)
        buffers = named_buffers(self._model) if self._may_have_buffers else {}
        weights = start_hashes(self._parameters)
        self._pending.append(_Pending(evidence, weights, start_hashes(list(buffers.values())), list(buffers)))
        self._local = LocalSum(len(self.named), self._reference.promise.exact) if keep_gradient else None
        self._all_hooks = self._all_hooks or self._gradient_hooks()
        self._is_in_step, self.residuals_before = True, self.residuals()
        if self._reference.promise.over_tcp:
            if step.index <= self._reference.plan.first_step + _CONNECTIONS_SETTLE_BY_STEP:
                self._traffic.find_connections()
            self._sent_before = self._traffic.bytes_sent()
        return evidence

    def before_forward(self, batch: MicroBatch) -> None:
        self._sum_what_was_kept()
        self._states.append((batch, self._reference.workload.device.random_state()))
        part = batch.position if self._reference.promise.exact else batch.rank
        if self._local and part != self._part:
            self._local.end_part()
        self._weight, self._part = batch.weight, part

    def after_exchange(self) -> Sequence[Tensor | None]:
        """Returns this process's own gradient, if it was to be kept."""
        pending = self._pending[-1]
        evidence = pending.evidence
        if (sent := self._traffic.bytes_sent()) is not None and self._sent_before is not None:
            evidence.bytes_sent = sent - self._sent_before
        evidence.drawn = [Drawn(b.rank, b.indices.tolist(), b.seed, fingerprint(s)) for b, s in self._states]
        if evidence.drawn:
            now = fingerprint(self._reference.workload.device.random_state())
            evidence.uses_randomness = now != evidence.drawn[-1].random_state
        if not self._models_hooks <= self._gradient_hooks() <= self._all_hooks:
            reason = "the model had added or removed a hook on a parameter, which the checks cannot follow."
            evidence.doubts = dict.fromkeys((Stage.LOCAL, Stage.EXCHANGE), reason)
        self._sum_what_was_kept()
        for sign, residuals in ((1, self.residuals_before), (-1, self.residuals())):
            pending.residuals += self._terms(_present(residuals), sign)
        gradients = [parameter.grad for parameter in self.named.values()]
        pending.delivered, pending.delivered_hashes = (
            self._terms(_present(gradients)),
            start_hashes(gradients),
        )
        local = self._local.total() if self._local else ()
        self._is_in_step, self._states, self._local = False, [], None
        return local

    def complete(self) -> None:
        """Read what the steps since the last call have started. This waits for a GPU."""
        for pending in self._pending:
            evidence = pending.evidence
            evidence.weights, evidence.buffers_before = pending.weights(), pending.buffers()
            evidence.buffers_in_forward = pending.buffers_in_forward() if pending.buffers_in_forward else None
            if (names := (pending.buffer_names, pending.names_in_forward)) != self._names_given:
                evidence.buffer_names = self._names_given = names
            evidence.delivered = pending.delivered_hashes()
            self._add_sums(evidence, pending)
        self._pending = []

    def _gradient_hooks(self) -> set[int]:
        parameters = self.named.values() if self._reference.workload.architecture.from_factory else ()
        tables = (table for p in parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks))
        return {key for table in tables for key in table or ()}

    def _add_sums(self, evidence: Evidence, pending: _Pending) -> None:
        count = len(self.named)

        def added(
            terms: Sequence[_Terms], signed: bool = False
        ) -> tuple[list[float], list[float], list[float]]:
            """For each tensor: the checksums, the norms, and the unweighted squares, each added up."""
            checksums, norms, squares = ([0.0] * count for _ in range(3))
            for term in terms:
                for index, (checksum, squared) in zip(term.indices, term.sums().tolist(), strict=True):
                    checksums[index] += checksum * term.weight if signed else checksum
                    norms[index] += math.sqrt(squared)
                if term.squares is not None:
                    for index, squared in zip(term.indices, term.squares.tolist(), strict=True):
                        squares[index] += squared / term.weight**2
            return checksums, norms, squares

        used = {index for terms in pending.local for index in terms.indices}
        evidence.used = [index in used for index in range(count)]
        local, evidence.local_norms, local_squares = added(pending.local)
        if pending.rewritten:
            checksums, norms, _ = added(list(pending.rewritten.values()))
            for index in {index for _, index in pending.rewritten}:
                local[index] = checksums[index]
                evidence.local_norms[index] += norms[index]
        residuals, evidence.residual_norms, _ = added(pending.residuals, signed=True)
        evidence.local_sums = [
            gradient + residual for gradient, residual in zip(local, residuals, strict=True)
        ]
        evidence.delivered_sums, _, delivered_squares = added(pending.delivered)
        if self._reference.recipe.needs_norms:
            evidence.local_squares, evidence.delivered_squares = local_squares, delivered_squares

    def _terms(self, tensors: Sequence[tuple[int, Tensor]], weight: float = 1) -> list[_Terms]:
        if not tensors:
            return []
        indices, values = [index for index, _ in tensors], [tensor for _, tensor in tensors]
        needs_norms = self._reference.recipe.needs_norms
        squares = torch.stack([squared_norm(tensor) for tensor in values]) if needs_norms else None
        return [_Terms(indices, start_sums(values), weight, squares)]

    def _sum_what_was_kept(self) -> None:
        self._pending[-1].local += self._terms(self._kept, self._weight)
        self._kept = []

    def _see_gradient(self, index: int, gradient: Tensor | None) -> None:
        if gradient is None or not self._is_in_step:
            return
        if gradient.is_cpu and gradient.numel() > _KEEP_UP_TO:
            self._pending[-1].local += self._terms([(index, gradient)], self._weight)
        else:
            self._kept.append((index, gradient))  # autograd copies a gradient that someone else holds
        if self._local:
            self._local.add(index, gradient)

    def _see_sum(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is not None and self._is_in_step:
            (self._pending[-1].rewritten[self._part, index],) = self._terms([(index, parameter.grad)])
            if self._local:
                self._local.replace(index, parameter.grad)

    def _see_buffers(self, *_: object) -> None:
        if self._is_in_step and (pending := self._pending[-1]).buffers_in_forward is None:
            buffers = named_buffers(self._model)
            pending.buffers_in_forward = start_hashes(list(buffers.values()))
            pending.names_in_forward = list(buffers)


def _present(tensors: Sequence[Tensor | None]) -> list[tuple[int, Tensor]]:
    return [(index, tensor) for index, tensor in enumerate(tensors) if tensor is not None]
