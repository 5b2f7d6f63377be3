"""Repeats the optimizer's step on copies of the elements that this rank updates, and compares the bits.

It starts from the delivered gradient and not from the true mean, because Adam turns a rounding error in a
gradient near zero into a whole step. Only a sharded update may differ, and only by rounding.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.harness.loss_scale import LossScale
from bench.harness.recipe import Reach
from bench.harness.spec import TrainSpec
from bench.harness.state.spill import Spill
from bench.parallel.engine import Engine, Settings
from bench.system.collectives import all_gather_object
from bench.system.tensors.fingerprints import differing, fingerprint
from bench.system.tensors.norms import squared_norm, total_norm
from bench.system.tensors.optimizers import retargeted
from bench.system.tensors.shards import narrowed
from bench.verify.bounds import unit_roundoff
from bench.verify.elementwise import packed
from bench.verify.evidence import Hashes, RunEvidence
from bench.verify.ledger import Violation, wrong_update
from bench.verify.replay.digests import PendingHashes, joined, start_hashes, start_named_hashes

_ELEMENTS_AT_ONCE = 1 << 20
# Kernels may round the end of a tensor in another way than the rest, and a shard has other ends.
_ROUNDINGS_IN_UPDATE = 4
_ROUNDINGS_IN_NORM = 64

# One parameter's optimizer state, with its weight and its gradient under these two further keys.
Slots = dict[str, Any]
_WEIGHT, _GRADIENT = ".weight", ".grad"


class _ClippingNorms(NamedTuple):
    """The norm by which the gradient should be clipped, and the one by which a mistaken rank would clip."""

    total: Tensor
    of_shard: Tensor
    slack: float = 0  # relative: how far from `total` a sum of the shards' norms may lie


class _SpilledSlots:
    """Each parameter's slots, with their tensors on the disk."""

    def __init__(self, by_name: Mapping[str, Slots]) -> None:
        self._slots = {name: dict(slots) for name, slots in by_name.items()}
        self._places = {place: index for index, place in enumerate(_places_of_tensors(by_name))}
        self._spill = Spill(len(self._places))
        for (name, key), index in self._places.items():
            self._spill[index] = by_name[name][key]
            self._slots[name][key] = None

    def __getitem__(self, name: str) -> Slots:
        return {
            key: self._spill[self._places[name, key]] if (name, key) in self._places else value
            for key, value in self._slots[name].items()
        }


class UpdateReplay:
    """Repeats one rank's updates. `model` is a plain one, which gives the optimizer's groups."""

    def __init__(self, spec: TrainSpec, model: nn.Module, engine: Engine, loss_scale: LossScale) -> None:
        self.always_bit_equal = True
        self._recipe = spec.recipe
        self._sharding = spec.sharding
        self._dtype = spec.workload.dtype
        self._engine = engine
        self._loss_scale = loss_scale
        self._optimizer = spec.recipe.build_optimizer(model)
        self._optimizer.state.clear()
        self._named = dict(model.named_parameters())
        # Each parameter's slots with hashes for the tensors, before the update and after it.
        self._untouched: dict[str, Slots] = {}
        self._expected: dict[str, Slots] = {}
        self._settings: Sequence[Settings] = ()
        self._scale = 1.0
        self._norms: _ClippingNorms | None = None
        self._kept: _SpilledSlots | None = None  # what a sharded update began from

    def before_step(self, weights_at_end: Hashes) -> None:
        """Note what the update must find. The passes may write `weights_at_end` first, as max_norm does."""
        self._untouched = {name: _hashes(slots) for name, slots in self._present().items()}
        for name in self._untouched.keys() & weights_at_end.keys():
            self._untouched[name][_WEIGHT] = weights_at_end[name]

    def check_untouched(self, step: int, names: Collection[str] | None = None) -> Iterator[Violation]:
        """Yield the first weight or state that has changed since `before_step`."""
        for name, slots in self._present(names).items():
            now, before = _hashes(slots), self._untouched[name]
            if now != before:
                yield _changed_outside_update(step, name, is_state=now[_WEIGHT] == before[_WEIGHT])
                return

    def begin(self, settings: Sequence[Settings]) -> None:
        """Take the settings of each parameter group for the coming update."""
        self._expected = {}
        self._settings = settings

    def run(self, names: Collection[str] | None = None) -> None:
        """Repeat the update, on all ranks and before the engine's. A late one comes in parts, by `names`."""
        for updated in self._repeated(names):
            self._expected |= {name: _hashes(slots) for name, slots in updated.items()}

    def start_expected(self) -> tuple[PendingHashes, PendingHashes]:
        """Repeat the update as `run` does, but return the hashes of the weights and states that it leaves."""
        weights, states = [], []
        for updated in self._repeated():
            weights.append(start_named_hashes({name: slots[_WEIGHT] for name, slots in updated.items()}))
            states.append(_start_state(updated))
        return joined(weights), joined(states)

    def start_state(self) -> PendingHashes:
        """Hash each parameter's optimizer state as it is now."""
        return _start_state(self._present())

    def check(self, step: int) -> Iterator[Violation]:
        """Hold the engine's update against what `run` made."""
        present, norms = self._present(), self._norms
        unequal = [name for name, slots in present.items() if _hashes(slots) != self._expected.get(name)]
        self.always_bit_equal &= not unequal
        wrong = [name for name in unequal if not self._is_near(name, present[name], norms and norms.total)]
        if not wrong:
            return
        if norms and all(self._is_near(name, present[name], norms.of_shard) for name in wrong):
            seen = (
                f"gradient was clipped by the norm of its own shard, {norms.of_shard:.4g}, and not by the "
                f"whole gradient's, {norms.total:.4g}."
            )
            remedy = "Add up the squared norms over the sharding group before clipping."
            yield _violation(
                step, wrong[0], seen, remedy, shard_norm=float(norms.of_shard), norm=float(norms.total)
            )
        elif self._kept and all(present[name][_WEIGHT].equal(self._kept[name][_WEIGHT]) for name in wrong):
            remedy = "Sharding replaces the parameters, so make the optimizer after it."
            yield _violation(step, wrong[0], f"shard of {wrong[0]} was not updated.", remedy)
        else:
            yield _other_update(step, wrong[0])

    def _present(self, names: Collection[str] | None = None) -> dict[str, Slots]:
        """Return the engine's own slots, for the elements that this rank updates."""
        engine, spans = self._engine, self._engine.spans
        weights, gradients = engine.local_parameters(), engine.local_gradients()
        found = {}
        for name, state in engine.local_optimizer_state().items():
            if spans.optimizer[name] and (names is None or name in names):
                weight = narrowed(weights[name], spans.parameters[name], spans.optimizer[name])
                found[name] = {**state, _WEIGHT: weight, _GRADIENT: gradients[name]}
                if self._sharding.scatters:
                    found[name] = {key: _flat(value) for key, value in found[name].items()}
        return found

    def _repeated(self, names: Collection[str] | None = None) -> Iterator[dict[str, Slots]]:
        """Yield what the update should leave, a few parameters at a time to save memory."""
        present = self._present(names)
        self._scale = self._loss_scale.scale
        self._norms = self._kept = None
        if self._loss_scale.is_enabled:
            is_finite = all(bool(gradient.isfinite().all()) for gradient in self._gradients())
            if not all(all_gather_object(is_finite)):  # the scaler skips this update
                yield present
                return
        if self._recipe.clip is not None:
            self._norms = self._take_norms()
        chunks = packed(present, lambda name: present[name][_WEIGHT].numel(), _ELEMENTS_AT_ONCE)
        for chunk in [list(present)] if self._recipe.reach == Reach.MODEL else chunks:
            yield self._updated({name: present[name] for name in chunk}, self._norms and self._norms.total)
        if self._sharding.scatters:
            self._kept = _SpilledSlots(present)

    def _gradients(self) -> list[Tensor]:
        return [gradient for gradient in self._engine.local_gradients().values() if gradient is not None]

    def _take_norms(self) -> _ClippingNorms:
        gradients = self._gradients()
        own = total_norm(gradients) / self._scale  # a power of two, which changes no digit
        if not self._sharding.scatters:
            return _ClippingNorms(own, own)
        # In one float32 sum, the norm of a large tensor errs by far more than a few roundings.
        precise = sum(float(squared_norm(gradient)) for gradient in gradients) / self._scale**2
        squares = all_gather_object([float(own) ** 2, precise])[: self._sharding.ranks]
        summed, true = (math.sqrt(sum(column)) for column in zip(*squares, strict=True))
        slack = _ROUNDINGS_IN_NORM * unit_roundoff(self._dtype) + (abs(summed / true - 1) if true else 0)
        return _ClippingNorms(torch.tensor(true, dtype=self._dtype), own, slack)

    def _updated(self, before: Mapping[str, Slots], norm: Tensor | None) -> dict[str, Slots]:
        """Return what a fresh optimizer makes of copies of these slots, if it clips by `norm`."""
        copies = {name: {key: _copy(value) for key, value in slots.items()} for name, slots in before.items()}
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
        """Return whether the rounding of a sharded update, and of its norm, explains the difference."""
        if not self._kept:
            return False
        before = {name: self._kept[name]}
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


class _StartedUpdate(NamedTuple):
    """The hashes around one update, which have not been read yet."""

    evidence: RunEvidence
    state_before: PendingHashes
    expected_weights: PendingHashes
    expected_state: PendingHashes
    weights: PendingHashes
    state: PendingHashes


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
        self._unread: list[_StartedUpdate] = []
        # The weights and the optimizer's state, as the last update that was read left them.
        self._left: tuple[Hashes, Hashes] | None = None

    def before_update(self) -> None:
        """Repeat the update, on all ranks, once the replay has the step's settings."""
        self._before = self._replay.start_state(), *self._replay.start_expected()

    def after_update(self, evidence: RunEvidence) -> None:
        weights = start_named_hashes(self._engine.local_parameters())
        self._unread.append(_StartedUpdate(evidence, *self._before, weights, self._replay.start_state()))

    def complete(self) -> None:
        """Add what was found to each step's evidence, which the probe must have completed."""
        for update in self._unread:
            update.evidence.violations += self._violations(update)
        self._unread = []

    def _violations(self, update: _StartedUpdate) -> Iterator[Violation]:
        evidence = update.evidence
        weights, state = update.weights(), update.state()
        left, self._left = self._left, (weights, state)
        if left:
            for name in [] if self._tests_may_write else differing(left[0], evidence.weights):
                yield _changed_outside_update(evidence.step, name, is_state=False)
            for name in differing(left[1], update.state_before()):
                yield _changed_outside_update(evidence.step, name, is_state=True)
        # A frozen weight must stay as the update found it.
        expected = evidence.weights | evidence.changed_weights | update.expected_weights()
        for name in (*differing(weights, expected), *differing(state, update.expected_state())):
            yield _other_update(evidence.step, name)


def _changed_outside_update(step: int, name: str, is_state: bool) -> Violation:
    what = f"optimizer state for {name}" if is_state else name
    remedy = "Nothing in the forward pass, the backward pass or the exchange should step or reset it."
    return _violation(step, name, f"{what} changed before the update.", remedy)


def _other_update(step: int, name: str) -> Violation:
    seen = f"update of {name} is not what the optimizer makes of the delivered gradient."
    return _violation(step, name, seen, "Look at its settings, its hooks, and whatever runs just before it.")


def _violation(step: int, name: str, seen: str, remedy: str, **figures: float) -> Violation:
    rank = dist.get_rank()
    return wrong_update(step, rank, name, f"rank {rank}'s {seen}", remedy, figures)


def _start_state(by_name: Mapping[str, Slots]) -> PendingHashes:
    """Start one hash for each parameter's optimizer state. They mean nothing to another process."""
    states = {
        name: {key: value for key, value in slots.items() if key not in (_WEIGHT, _GRADIENT)}
        for name, slots in by_name.items()
    }
    places = _places_of_tensors(states)
    hashes = start_hashes([states[name].pop(key) for name, key in places])

    def result() -> Hashes:
        for (name, key), found in zip(places, hashes(), strict=True):
            states[name][key] = found
        return {name: hash(repr(sorted(state.items()))) for name, state in states.items()}

    return result


def _places_of_tensors(by_name: Mapping[str, Slots]) -> list[tuple[str, str]]:
    return [(name, key) for name, slots in by_name.items() for key in slots if torch.is_tensor(slots[key])]


def _hashes(slots: Slots) -> Slots:
    return {key: fingerprint(v) if torch.is_tensor(v) else v for key, v in slots.items() if key != _GRADIENT}


def _copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


def _flat(value: Any) -> Any:
    return value.reshape(-1) if torch.is_tensor(value) and value.dim() else value


def _distance(left: Any, right: Any) -> float:
    return float((torch.as_tensor(left).double() - right).norm())
