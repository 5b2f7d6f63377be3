"""What one process saw of one step. It is gathered on every step, so it is small and cheap."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from bench.checks.fingerprints import by_name, checksum, fingerprint, fingerprints
from bench.checks.local_sum import LocalSum
from bench.checks.reference import Reference
from bench.checks.traffic import Traffic
from bench.records import Finding
from bench.state.buffers import Buffers, named_buffers
from bench.training.norms import squared_norm
from bench.workloads.plan import MicroBatch, Step

Residuals = Callable[[], Sequence[Tensor | None]]
# Up to this size, copying a gradient costs the step less than summing it, which can wait.
_COPY_UP_TO = 1 << 15
_CONNECTIONS_SETTLE_BY_STEP = 2


class Stage(StrEnum):
    """In the order in which a step can go wrong."""

    WEIGHTS = "weights"
    BUFFERS = "buffers"
    DATA = "data"
    LOCAL = "local gradient"
    EXCHANGE = "exchange"
    UPDATE = "update"


class Drawn(NamedTuple):
    rank: int
    indices: list[int]
    seed: int
    random_state: int


@dataclass
class Evidence:
    step: int
    epoch: int
    weights: list[int | None]
    buffers_before: list[int]
    weights_as_built: list[int | None] | None = None  # at step 0
    buffers_in_forward: list[int] | None = None
    # Their names before the step and in its forward pass, unless those are the names last given.
    buffer_names: tuple[list[str], list[str]] | None = None
    drawn: list[Drawn] = field(default_factory=list)
    uses_randomness: bool = False
    # For each trainable tensor: whether it had a gradient, the checksum of what was put into the
    # exchange, and the norms of its micro-batches and of its residuals, each added up.
    used: list[bool] = field(default_factory=list)
    local_sums: list[float] = field(default_factory=list)
    local_norms: list[float] = field(default_factory=list)
    residual_norms: list[float] = field(default_factory=list)
    delivered: list[int | None] = field(default_factory=list)
    delivered_sums: list[float] = field(default_factory=list)
    # Where the rates depend on them: the unweighted micro-batches' squared norms, added up, and the mean's.
    local_squares: list[float] = field(default_factory=list)
    delivered_squares: list[float] = field(default_factory=list)
    bytes_sent: int | None = None
    rates: list[float] = field(default_factory=list)
    # From the replay.
    is_repeatable: bool = True
    findings: dict[Stage, Finding] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"findings": {stage: vars(finding) for stage, finding in self.findings.items()}}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields["drawn"] = [Drawn(*drawn) for drawn in fields["drawn"]]
        fields["findings"] = {
            Stage(stage): Finding.from_json(found) for stage, found in fields["findings"].items()
        }
        return cls(**fields)


class Recorder:
    """Hooks on the model itself. They see each gradient before autograd accumulates it or a backend can."""

    def __init__(self, model: nn.Module, reference: Reference) -> None:
        self.named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.residuals: Residuals = tuple
        self.residuals_before: Sequence[Tensor | None] = ()
        self._reference = reference
        self._parameters = list(model.parameters())
        self._model = model
        self._as_built = fingerprints(self._parameters)
        self._traffic = Traffic()
        self._sent_before: int | None = None
        self._local: LocalSum | None = None
        self._terms: list[tuple[int, float, Tensor | tuple[Tensor, Tensor]]] = []
        self._weight = 1.0
        self._states: list[tuple[MicroBatch, Tensor]] = []
        # By part and tensor: the sum so far, where the model's own hooks change it after it is accumulated.
        self._rewritten: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._part = 0
        self._buffers_in_forward: dict[str, Tensor] | None = None
        self._names_before: list[str] = []
        self._names_given: tuple[list[str], list[str]] = ([], [])
        self._hooks = [
            p.register_hook(partial(self._see_gradient, n)) for n, p in enumerate(self.named.values())
        ]
        self._hooks += [
            p.register_post_accumulate_grad_hook(partial(self._see_sum, n))
            for n, p in enumerate(self.named.values())
            if p._post_accumulate_grad_hooks
        ]
        if named_buffers(model) or reference.workload.architecture.from_factory:
            # Through the class, since TorchScript hides the method. First, since a hook may move buffers.
            self._hooks.append(nn.Module.register_forward_pre_hook(model, self._see_buffers, prepend=True))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._traffic.close()

    def begin(self, step: Step, keep_gradient: bool) -> Evidence:
        buffers = by_name(named_buffers(self._model))
        evidence = Evidence(step.index, step.epoch, fingerprints(self._parameters), list(buffers.values()))
        self._names_before = list(buffers)
        if step.index == 0:
            evidence.weights_as_built = self._as_built
        self._local = LocalSum(len(self.named), self._reference.promise.exact) if keep_gradient else None
        self._terms, self._rewritten, self._buffers_in_forward = [], {}, None
        self.residuals_before = self.residuals()
        if self._reference.promise.over_tcp:
            if step.index <= self._reference.plan.first_step + _CONNECTIONS_SETTLE_BY_STEP:
                self._traffic.find_connections()
            self._sent_before = self._traffic.bytes_sent()
        return evidence

    def before_forward(self, batch: MicroBatch) -> None:
        self._weight = batch.weight
        self._states.append((batch, self._reference.workload.device.random_state()))
        part = batch.position if self._reference.promise.exact else batch.rank
        if self._local and part != self._part:
            self._local.end_part()
        self._part = part

    def after_exchange(self, evidence: Evidence) -> Sequence[Tensor | None]:
        """Completes `evidence`. Returns this process's own gradient, if it was to be kept."""
        if (sent := self._traffic.bytes_sent()) is not None and self._sent_before is not None:
            evidence.bytes_sent = sent - self._sent_before
        if self._buffers_in_forward is not None:
            evidence.buffers_in_forward = list(by_name(self._buffers_in_forward).values())
        if (names := (self._names_before, list(self._buffers_in_forward or ()))) != self._names_given:
            evidence.buffer_names = self._names_given = names
        evidence.drawn = [Drawn(b.rank, b.indices.tolist(), b.seed, fingerprint(s)) for b, s in self._states]
        if evidence.drawn:
            now = fingerprint(self._reference.workload.device.random_state())
            evidence.uses_randomness = now != evidence.drawn[-1].random_state
        self._add_checksums(evidence)
        local = self._local.total() if self._local else ()
        self._states, self._terms, self._local = [], [], None
        return local

    def _add_checksums(self, evidence: Evidence) -> None:
        count = len(self.named)
        evidence.used = [False] * count
        evidence.local_sums, evidence.local_norms, evidence.residual_norms = ([0.0] * count for _ in range(3))

        def add(index: int, term: Tensor | tuple[Tensor, Tensor], norms: list[float], sign: int = 1) -> float:
            total, squares = (
                part.item() for part in (term if isinstance(term, tuple) else self._summed(term))
            )
            evidence.local_sums[index] += sign * total
            norms[index] += math.sqrt(squares)
            return squares

        local_squares = [0.0] * count
        for index, weight, term in self._terms:
            evidence.used[index] = True
            local_squares[index] += add(index, term, evidence.local_norms) / weight**2
        for _, index in self._rewritten:
            evidence.local_sums[index] = 0
        for (_, index), term in self._rewritten.items():
            add(index, term, evidence.local_norms)
        for sign, residuals in ((1, self.residuals_before), (-1, self.residuals())):
            for index, residual in enumerate(residuals):
                if residual is not None:
                    add(index, residual, evidence.residual_norms, sign)
        gradients = [parameter.grad for parameter in self.named.values()]
        evidence.delivered = fingerprints(gradients)
        evidence.delivered_sums = [0.0 if g is None else checksum(g.reshape(-1)).item() for g in gradients]
        if self._reference.recipe.needs_norms:
            evidence.local_squares = local_squares
            evidence.delivered_squares = [0.0 if g is None else squared_norm(g).item() for g in gradients]

    def _summed(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Its checksum and its squared norm, which a bound needs only roughly and a rate precisely."""
        flat = tensor.reshape(-1)
        return checksum(flat), squared_norm(flat) if self._reference.recipe.needs_norms else flat.dot(flat)

    def _see_gradient(self, index: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        is_small = gradient.numel() <= _COPY_UP_TO
        self._terms.append((index, self._weight, gradient.clone() if is_small else self._summed(gradient)))
        if self._local:
            self._local.add(index, gradient)

    def _see_sum(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._rewritten[self._part, index] = self._summed(parameter.grad)
            if self._local:
                self._local.replace(index, parameter.grad)

    def _see_buffers(self, *_: object) -> None:
        if self._buffers_in_forward is None:
            # Copies, since hashing would wait for a GPU while the clock runs.
            self._buffers_in_forward = Buffers.of(self._model).values
