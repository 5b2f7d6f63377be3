"""Repeats the optimizer's step on copies of the elements that this rank updates, and compares the bits.

It starts from the delivered gradient and not from the true mean, because Adam turns a rounding error in a
gradient near zero into a whole step. Only a sharded update may differ, or one that is clipped by a norm that
the engine adds up in its own way, and only by rounding.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.harness.loss_scale import LossScale
from bench.harness.model_copy import Spill
from bench.harness.recipe import Reach
from bench.harness.spec import TrainSpec
from bench.parallel.engine import Engine, Settings
from bench.system.collectives import all_gather_object
from bench.system.tensors import differing, mapped, narrowed, tensors_among
from bench.system.tensors.updates import retargeted, squared_norm, total_norm
from bench.verify.bounds import unit_roundoff
from bench.verify.elementwise import packed
from bench.verify.evidence import Hashes, RunEvidence
from bench.verify.ledger import Violation, wrong_update
from bench.verify.replay.digests import PendingHashes, joined, start_hashes

_ELEMENTS_AT_ONCE = 1 << 20
# Kernels may round the end of a tensor in another way than the rest, and a shard has other ends.
_ROUNDINGS_IN_UPDATE = 4
_ROUNDINGS_IN_NORM = 64

# One parameter's optimizer state, with its weight and its gradient under these two further keys.
Slots = dict[str, Any]
_WEIGHT, _GRADIENT = ".weight", ".grad"
# Among hashes, a weight's goes by the parameter's name, and that of its whole state by the name after this.
_STATE = "optimizer state for "


class _ClippingNorms(NamedTuple):
    """The norm by which the gradient should be clipped, and the one by which a mistaken rank would clip."""

    total: Tensor
    of_shard: Tensor
    slack: float = 0  # relative: how far from `total` a sum of the pieces' norms may lie


class _KeptSlots:
    """Copies of some parameters' slots, whose tensors wait on the disk."""

    def __init__(self) -> None:
        self._spill = Spill(0)
        self.by_name: dict[str, Slots] = {}  # with each tensor's place in the spill in its stead

    def add(self, by_name: Mapping[str, Slots]) -> None:
        def place_of(tensor: Tensor) -> Tensor:
            self._spill.append(tensor)
            return torch.tensor(len(self._spill) - 1)

        self.by_name |= mapped(place_of, by_name)

    def read(self, name: str) -> Slots:
        slots: Slots = mapped(lambda place: self._spill[int(place)], self.by_name[name])
        return slots


class UpdateReplay:
    """Repeats one rank's updates. `model` is a plain one, which gives the optimizer's groups."""

    def __init__(self, spec: TrainSpec, model: nn.Module, engine: Engine, loss_scale: LossScale) -> None:
        self.always_bit_equal = True
        self.on_updated: Callable[[str, Tensor], None] = lambda name, weight: None  # hears of `run`'s results
        self._recipe = spec.recipe
        self._sharding = spec.sharding
        self._dtype = spec.workload.dtype
        self._engine = engine
        self._loss_scale = loss_scale
        self._optimizer = spec.recipe.build_optimizer(model)
        self._optimizer.state.clear()
        self._named = dict(model.named_parameters())
        self._untouched: Hashes = {}  # what the update must find
        self.expected: list[PendingHashes] = []  # what it must leave
        self._settings: Sequence[Settings] = ()
        self._scale = 1.0
        self._norms: _ClippingNorms | None = None
        self._kept: _KeptSlots | None = None  # what the update began from, if that is needed afterwards

    @property
    def rounds_norm_otherwise(self) -> bool:
        """Whether the engine clips whole gradients by a norm that need not have the bits of torch's."""
        return self._recipe.clip is not None and self._engine.rounds_norm_otherwise

    @property
    def _may_round(self) -> bool:
        return self._sharding.scatters or self.rounds_norm_otherwise

    def before_step(self, weights_at_end: Hashes) -> None:
        """Note what the update must find. The passes may write `weights_at_end` first, as max_norm does."""
        self._untouched = _start_hashes(self._present())() | weights_at_end

    def check_untouched(self, step: int, names: Collection[str] | None = None) -> list[Violation]:
        """Return the first weight or state that has changed since `before_step`."""
        now = _start_hashes(self._present(names))()
        return [_changed_outside_update(step, key) for key in now if now[key] != self._untouched[key]][:1]

    def begin(self, settings: Sequence[Settings]) -> None:
        """Take the settings of each parameter group for the coming update."""
        self.expected = []
        self._settings = settings
        self._norms = self._kept = None

    def run(self, names: Collection[str] | None = None) -> None:
        """Repeat the update, on all ranks and before the engine's. A late one comes in parts, by `names`."""
        present = self._present(names)
        self._scale = self._loss_scale.scale
        if names is not None and self._recipe.clip is not None:
            self._keep(present)  # for `run_clipped`, since the norm needs all the parts
            return
        if self._loss_scale.is_enabled:
            is_finite = all(bool(gradient.isfinite().all()) for gradient in self._gradients())
            if not all(all_gather_object(is_finite)):  # the scaler skips this update
                self.expected.append(_start_hashes(present))
                return
        if self._recipe.clip is not None:
            self._norms = self._take_norms(self._gradients())
        # A few parameters at a time, to save memory, unless the optimizer needs them all together.
        chunks = packed(present, lambda name: present[name][_WEIGHT].numel(), _ELEMENTS_AT_ONCE)
        for chunk in [list(present)] if self._recipe.reach == Reach.MODEL else chunks:
            before = {name: present[name] for name in chunk}
            updated = self._updated(before, self._norms and self._norms.total)
            self.expected.append(_start_hashes(updated))
            for name in chunk:
                self.on_updated(name, updated.pop(name)[_WEIGHT])
        if self._may_round:
            self._keep(present)

    def run_clipped(self, delivered: Iterable[Tensor | None]) -> None:
        """Repeat a late update that is clipped, once all its gradients have come. They must be unclipped."""
        if self._kept and self._recipe.clip is not None:
            self._norms = self._take_norms(tensors_among(delivered))
            for name in self._kept.by_name:
                updated = self._updated({name: self._kept.read(name)}, self._norms.total)
                self.expected.append(_start_hashes(updated))

    def start_states(self) -> PendingHashes:
        """Hash each parameter's optimizer state as it is now."""
        return _start_hashes(self._present(), with_weights=False)

    def check(self, step: int) -> Iterator[Violation]:
        """Hold the engine's update against what `run` made."""
        present, norms = self._present(), self._norms
        now, expected = _start_hashes(present)(), joined(self.expected)()
        unequal = dict.fromkeys(key.removeprefix(_STATE) for key in now if now[key] != expected.get(key))
        self.always_bit_equal &= not unequal
        wrong = list(unequal)
        if self._may_round:
            wrong = [name for name in wrong if not self._is_near(name, present[name], norms and norms.total)]
        if not wrong:
            return

        def fits(norm: Tensor | None) -> bool:
            return all(self._is_near(name, present[name], norm) for name in wrong)

        shards = self._kept if self._sharding.scatters else None
        if norms and shards and fits(norms.of_shard):
            seen = (
                f"gradient was clipped by the norm of its own shard, {norms.of_shard:.4g}, and not by the "
                f"whole gradient's, {norms.total:.4g}."
            )
            remedy = "Add up the squared norms over the sharding group before clipping."
            figures = {"shard_norm": float(norms.of_shard), "norm": float(norms.total)}
            yield _violation(step, wrong[0], seen, remedy, **figures)
        elif shards and all(present[name][_WEIGHT].equal(shards.read(name)[_WEIGHT]) for name in wrong):
            remedy = "Sharding replaces the parameters, so make the optimizer after it."
            yield _violation(step, wrong[0], f"shard of {wrong[0]} was not updated.", remedy)
        elif norms and fits(None) and not fits(norms.total):
            seen = (
                f"gradient of {wrong[0]} was not clipped, though the whole one's norm is {norms.total:.4g}."
            )
            remedy = "Every part of the update must wait for the norm."
            yield _violation(step, wrong[0], seen, remedy, norm=float(norms.total))
        else:
            yield _other_update(step, wrong[0])

    def _keep(self, present: Mapping[str, Slots]) -> None:
        self._kept = self._kept or _KeptSlots()
        self._kept.add(present)

    def _present(self, names: Collection[str] | None = None) -> dict[str, Slots]:
        """Return the engine's own slots, for the elements that this rank updates."""
        engine, spans = self._engine, self._engine.spans
        weights, gradients = engine.local_parameters(), engine.local_gradients()
        found = {}
        for name, state in engine.local_optimizer_state().items():
            if spans.optimizer[name] and (names is None or name in names):
                weight = narrowed(weights[name], spans.parameters[name], spans.optimizer[name])
                found[name] = {**state, _WEIGHT: weight, _GRADIENT: gradients[name]}
        return mapped(lambda t: t.reshape(-1) if t.dim() else t, found) if self._sharding.scatters else found

    def _gradients(self) -> list[Tensor]:
        return [gradient for gradient in self._engine.local_gradients().values() if gradient is not None]

    def _take_norms(self, gradients: Sequence[Tensor]) -> _ClippingNorms:
        own = total_norm(gradients) / self._scale  # a power of two, which changes no digit
        if not self._may_round:
            return _ClippingNorms(own, own)
        # In one float32 sum, the norm of a large tensor errs by far more than a few roundings.
        precise = sum(float(squared_norm(gradient)) for gradient in gradients) / self._scale**2
        squares = [[float(own) ** 2, precise]]
        if self._sharding.scatters:
            squares = all_gather_object(squares[0])[: self._sharding.ranks]
        summed, true = (math.sqrt(sum(column)) for column in zip(*squares, strict=True))
        slack = _ROUNDINGS_IN_NORM * unit_roundoff(self._dtype) + (abs(summed / true - 1) if true else 0)
        return _ClippingNorms(torch.tensor(true, dtype=self._dtype), own, slack)

    def _updated(self, before: Mapping[str, Slots], norm: Tensor | None) -> dict[str, Slots]:
        """Return what a fresh optimizer makes of copies of these slots, if it clips by `norm`."""
        copies = mapped(lambda tensor: tensor.detach().clone(), before)
        weights = {name: slots.pop(_WEIGHT) for name, slots in copies.items()}
        fresh = retargeted(self._optimizer, {self._named[name]: weight for name, weight in weights.items()})
        for group, settings in zip(fresh.param_groups, self._settings, strict=True):
            group.update(settings)
        for name, weight in weights.items():
            gradient = copies[name].pop(_GRADIENT)
            weight.grad = gradient if gradient is None or self._scale == 1 else gradient.div_(self._scale)
            fresh.state[weight] = copies[name]
        if self._recipe.clip is not None and norm is not None:
            nn.utils.clip_grads_with_norm_(list(weights.values()), self._recipe.clip, norm)
        fresh.step()
        updated = {name: {**fresh.state[weight], _WEIGHT: weight} for name, weight in weights.items()}
        vars(fresh).clear()  # an optimizer may be freed only by the cycle collector, so empty it now
        return updated

    def _is_near(self, name: str, after: Slots, norm: Tensor | None) -> bool:
        """Return whether the rounding of the update, and of its norm, explains the difference."""
        if not self._kept:
            return False
        before = {name: self._kept.read(name)}
        right = self._updated(before, norm)[name]
        edges = []  # what the smallest and the largest norm would give
        if norm is not None and self._norms:
            edges = [self._updated(before, norm * (1 + n * self._norms.slack))[name] for n in (-2, 2)]
        floor = _ROUNDINGS_IN_UPDATE * unit_roundoff(self._dtype)

        def allowed(key: str) -> float:
            of_update = floor * (_distance(right[key], 0) + _distance(right[key], before[name].get(key, 0)))
            return of_update + max((_distance(edge[key], right[key]) for edge in edges), default=0)

        return after.keys() - {_GRADIENT} == right.keys() and all(
            _distance(after[key], value) <= allowed(key) for key, value in right.items() if value is not None
        )


class EveryUpdate:
    """Checks every update of a backend that has the optimizer in its hands, as a user's class has.

    Such a backend may hook, wrap or replace the optimizer, and do something else on any one step. So each
    update is repeated, off the clock. Only hashes are kept, and they are read when the evidence is judged.
    """

    def __init__(self, replay: UpdateReplay, engine: Engine, tests_may_write: bool) -> None:
        """`tests_may_write` says that the model is tested between steps, and may then write to a weight."""
        self._replay = replay
        self._engine = engine
        self._tests_may_write = tests_may_write
        self._unread: list[Callable[[], None]] = []
        self._left: Hashes | None = None  # the weights and states, as the last update that was read left them

    def before_update(self) -> None:
        self._states_before = self._replay.start_states()
        self._replay.run()

    def after_update(self, evidence: RunEvidence, may_write: bool = False) -> None:
        """With `may_write`, the backend has rightly moved the trainable weights on from the optimizer's."""
        states_before, expected = self._states_before, joined(self._replay.expected)
        if may_write:
            weights = self._engine.local_parameters()
            expected = joined([expected, start_hashes({n: weights[n] for n in self._engine.spans.gradients})])
        after = joined([start_hashes(self._engine.local_parameters()), self._replay.start_states()])
        self._unread.append(lambda: self._judge(evidence, states_before(), expected(), after()))

    def complete(self) -> None:
        """Add what was found to each step's evidence, which the probe must have completed."""
        while self._unread:
            self._unread.pop(0)()

    def _judge(self, evidence: RunEvidence, states_before: Hashes, expected: Hashes, after: Hashes) -> None:
        left, self._left = self._left, after
        for key in differing(left, evidence.weights | states_before) if left else ():
            if key.startswith(_STATE) or not self._tests_may_write:
                evidence.violations.append(_changed_outside_update(evidence.step, key))
        # A frozen weight must stay as the update found it.
        for key in differing(after, evidence.weights | evidence.changed_weights | expected):
            evidence.violations.append(_other_update(evidence.step, key.removeprefix(_STATE)))


def _changed_outside_update(step: int, key: str) -> Violation:
    remedy = "Nothing in the forward pass, the backward pass or the exchange should step or reset it."
    return _violation(step, key.removeprefix(_STATE), f"{key} changed before the update.", remedy)


def _other_update(step: int, name: str) -> Violation:
    seen = f"update of {name} is not what the optimizer makes of the delivered gradient."
    return _violation(step, name, seen, "Look at its settings, its hooks, and whatever runs just before it.")


def _violation(step: int, name: str, seen: str, remedy: str, **figures: float) -> Violation:
    rank = dist.get_rank()
    return wrong_update(step, rank, name, f"rank {rank}'s {seen}", remedy, figures)


def _start_hashes(by_name: Mapping[str, Slots], with_weights: bool = True) -> PendingHashes:
    """Start a hash of each parameter's weight, and one of its state that means nothing to another process."""
    left_out = (_GRADIENT,) if with_weights else (_GRADIENT, _WEIGHT)
    kept = {name: {k: v for k, v in slots.items() if k not in left_out} for name, slots in by_name.items()}
    places = [(name, key) for name, slots in kept.items() for key in slots if torch.is_tensor(slots[key])]
    hashes = start_hashes({(name, key): kept[name].pop(key) for name, key in places})

    def result() -> Hashes:
        for (name, key), found in hashes().items():
            kept[name][key] = found
        by_key = {}
        for name, slots in kept.items():
            if with_weights:
                by_key[name] = slots.pop(_WEIGHT)
            by_key[_STATE + name] = hash(repr(sorted(slots.items())))
        return by_key

    return result


def _distance(left: Any, right: Any) -> float:
    return float((torch.as_tensor(left).detach().double() - right).norm())
