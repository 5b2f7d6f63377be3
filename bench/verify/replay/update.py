"""The optimizer's step, replayed from the delivered gradient, on the elements that this rank updates.

Not from the true mean: Adam turns a rounding error in a gradient near zero into a whole step.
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
from bench.records import Cause
from bench.system.collectives import all_gather_object
from bench.system.tensors.fingerprints import fingerprint
from bench.system.tensors.norms import squared_norm, total_norm
from bench.system.tensors.optimizers import retargeted
from bench.system.tensors.shards import narrowed
from bench.verify.bounds import unit_roundoff
from bench.verify.digests import PendingHashes, joined, start_hashes, start_named_hashes
from bench.verify.evidence import Hashes
from bench.verify.observations import Stage, Violation

_ELEMENTS_AT_ONCE = 1 << 20
# Kernels may round the end of a tensor in another way than the rest, and a shard has other ends.
_ROUNDINGS_IN_UPDATE = 4
_ROUNDINGS_IN_NORM = 64
_WEIGHT, _GRADIENT = ".weight", ".grad"

# One parameter's weight, gradient and optimizer state.
Slots = dict[str, Any]


class _Norms(NamedTuple):
    total: Tensor
    of_shard: Tensor
    slack: float = 0  # relative: how far from `total` a sum of the shards' norms may lie


class _Kept:
    """Each parameter's slots, with their tensors on the disk."""

    def __init__(self, by_name: Mapping[str, Slots]) -> None:
        self._slots = {name: dict(slots) for name, slots in by_name.items()}
        tensors = [
            (name, key) for name, slots in by_name.items() for key in slots if torch.is_tensor(slots[key])
        ]
        self._places, self._spill = {slot: index for index, slot in enumerate(tensors)}, Spill(len(tensors))
        for (name, key), index in self._places.items():
            self._spill[index], self._slots[name][key] = by_name[name][key], None

    def __getitem__(self, name: str) -> Slots:
        return {
            key: self._spill[self._places[name, key]] if (name, key) in self._places else value
            for key, value in self._slots[name].items()
        }


class UpdateReplay:
    """`model` is a plain one, of which only the optimizer's groups are taken."""

    def __init__(self, spec: TrainSpec, model: nn.Module) -> None:
        self.always_bit_equal = True
        self._recipe, self._sharding, self._dtype = spec.recipe, spec.sharding, spec.workload.dtype
        self._optimizer = spec.recipe.build_optimizer(model)
        self._optimizer.state.clear()
        self._named = dict(model.named_parameters())
        # The hashes of each parameter's slots, before the update and after it.
        self._untouched: dict[str, dict[str, Any]] = {}
        self._expected: dict[str, dict[str, Any]] = {}
        self._settings: Sequence[Settings] = ()
        self._scale = 1.0
        self._norms: _Norms | None = None
        # Where the engine may round in its own way, what the update began from.
        self._kept: _Kept | None = None

    def setup(self, engine: Engine) -> None:
        self._engine = engine

    def before_step(self, weights_at_end: Mapping[str, int]) -> None:
        """The forward pass may write to a weight, as max_norm does."""
        self._untouched = {name: _hashes(slots) for name, slots in self._present().items()}
        for name in self._untouched.keys() & weights_at_end.keys():
            self._untouched[name][_WEIGHT] = weights_at_end[name]

    def check_untouched(self, step: int, names: Collection[str] | None = None) -> Iterator[Violation]:
        for name, slots in self._present(names).items():
            if (now := _hashes(slots)) != (before := self._untouched[name]):
                what = name if now[_WEIGHT] != before[_WEIGHT] else f"optimizer state for {name}"
                yield changed_outside_update(step, name, what)
                return

    def begin(self, settings: Sequence[Settings], loss_scale: LossScale) -> None:
        self._expected, self._settings, self._loss_scale = {}, settings, loss_scale

    def run(self, names: Collection[str] | None = None) -> None:
        """Collective, before the engine's update. One that comes in parts has no norm and no scaler."""
        for updated in self._repeated(names):
            self._expected |= {name: _hashes(slots) for name, slots in updated.items()}

    def start_expected(self) -> tuple[PendingHashes, PendingHashes]:
        """Collective. As `run`, but return the hashes of the weights and the state that it leaves."""
        weights, states = [], []
        for updated in self._repeated():
            weights.append(start_named_hashes({name: slots[_WEIGHT] for name, slots in updated.items()}))
            states.append(_start_state(updated))
        return joined(weights), joined(states)

    def start_state(self) -> PendingHashes:
        """Hash each parameter's optimizer state as it is now."""
        return _start_state(self._present())

    def _repeated(self, names: Collection[str] | None = None) -> Iterator[dict[str, Slots]]:
        """Yield what the update should leave, a few parameters at a time."""
        present, loss_scale, self._scale = self._present(names), self._loss_scale, self._loss_scale.scale
        is_finite = not loss_scale.is_enabled or all(
            all_gather_object(all(bool(g.isfinite().all()) for g in self._gradients()))
        )
        if not is_finite:
            self._norms = self._kept = None
            yield present
            return
        self._norms = None if self._recipe.clip is None else self._take_norms()
        sizes = {name: slots[_WEIGHT].numel() for name, slots in present.items()}
        for chunk in [list(sizes)] if self._recipe.reach == Reach.MODEL else _chunks(sizes):
            yield self._updated({name: present[name] for name in chunk}, self._norms and self._norms.total)
        self._kept = _Kept(present) if self._sharding.scatters else None

    def check(self, step: int) -> Iterator[Violation]:
        present, norms = self._present(), self._norms
        unequal = [name for name, slots in present.items() if _hashes(slots) != self._expected.get(name)]
        self.always_bit_equal &= not unequal
        wrong = [n for n in unequal if not self._is_near(n, present[n], norms and norms.total)]
        if not wrong:
            return
        if norms and all(self._is_near(name, present[name], norms.of_shard) for name in wrong):
            figures = {"shard_norm": float(norms.of_shard), "norm": float(norms.total)}
            seen = (
                f"gradient was clipped by the norm of its own shard, {norms.of_shard:.4g}, and not by the "
                f"whole gradient's, {norms.total:.4g}."
            )
            remedy = "Add up the squared norms over the sharding group before clipping."
            yield _violation(step, wrong[0], seen, remedy, **figures)
        elif self._kept and all(present[n][_WEIGHT].equal(self._kept[n][_WEIGHT]) for n in wrong):
            seen = f"shard of {wrong[0]} was not updated."
            remedy = "Sharding replaces the parameters, so make the optimizer after it."
            yield _violation(step, wrong[0], seen, remedy)
        else:
            yield wrong_update(step, wrong[0])

    def _present(self, names: Collection[str] | None = None) -> dict[str, Slots]:
        engine, spans = self._engine, self._engine.spans
        weights, gradients, found = engine.local_parameters(), engine.local_gradients(), {}
        for name, state in engine.local_optimizer_state().items():
            if (span := spans.optimizer[name]) and (names is None or name in names):
                weight, gradient = narrowed(weights[name], spans.parameters[name], span), gradients[name]
                found[name] = {**state, _WEIGHT: weight, _GRADIENT: gradient}
        if self._sharding.scatters:
            return {
                name: {key: _flat(value) for key, value in slots.items()} for name, slots in found.items()
            }
        return found

    def _gradients(self) -> list[Tensor]:
        return [gradient for gradient in self._engine.local_gradients().values() if gradient is not None]

    def _take_norms(self) -> _Norms:
        """The scale is a power of two, and so changes no digit."""
        gradients = self._gradients()
        own = total_norm(gradients) / self._scale
        if not self._sharding.scatters:
            return _Norms(own, own)
        # In one float32 sum, the norm of a large tensor errs by far more than a few roundings.
        squares = all_gather_object(
            [float(own) ** 2, sum(float(squared_norm(g)) for g in gradients) / self._scale**2]
        )
        summed, true = (
            math.sqrt(sum(column)) for column in zip(*squares[: self._sharding.ranks], strict=True)
        )
        slack = _ROUNDINGS_IN_NORM * unit_roundoff(self._dtype) + (abs(summed / true - 1) if true else 0)
        return _Norms(torch.tensor(true, dtype=self._dtype), own, slack)

    def _updated(self, before: Mapping[str, Slots], norm: Tensor | None) -> dict[str, Slots]:
        """What a fresh optimizer leaves of copies."""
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
        """Whether the rounding of the update, and of the norm, explains the difference."""
        if not self._kept:
            return False
        before = {name: self._kept[name]}
        right = self._updated(before, norm)[name]
        norms = (
            [] if norm is None or not self._norms else [norm * (1 + n * self._norms.slack) for n in (-2, 2)]
        )
        edges = [self._updated(before, edge)[name] for edge in norms]
        floor = _ROUNDINGS_IN_UPDATE * unit_roundoff(self._dtype)
        return after.keys() - {_GRADIENT} == right.keys() and all(
            _distance(after[key], value)
            <= floor * (_distance(value, 0) + _distance(value, before[name].get(key, 0)))
            + max((_distance(edge[key], value) for edge in edges), default=0)
            for key, value in right.items()
            if value is not None
        )


def changed_outside_update(step: int, name: str, what: str) -> Violation:
    remedy = "Nothing in the forward pass, the backward pass or the exchange should step or reset it."
    return _violation(step, name, f"{what} changed before the update.", remedy)


def wrong_update(step: int, name: str) -> Violation:
    seen = f"update of {name} is not what the optimizer makes of the delivered gradient."
    return _violation(step, name, seen, "Look at its settings, its hooks, and whatever runs just before it.")


def _start_state(by_name: Mapping[str, Slots]) -> PendingHashes:
    """The hashes mean nothing to another process."""
    states = {
        name: {key: value for key, value in slots.items() if key not in (_WEIGHT, _GRADIENT)}
        for name, slots in by_name.items()
    }
    places = [(name, key) for name, state in states.items() for key in state if torch.is_tensor(state[key])]
    hashes = start_hashes([states[name][key] for name, key in places])
    for name, key in places:
        states[name][key] = None

    def result() -> Hashes:
        for (name, key), found in zip(places, hashes(), strict=True):
            states[name][key] = found
        return {name: hash(repr(sorted(state.items()))) for name, state in states.items()}

    return result


def _violation(step: int, name: str, seen: str, remedy: str, **figures: float) -> Violation:
    rank = dist.get_rank()
    return Violation(
        Stage.UPDATE, Cause.OPTIMIZER_UPDATE, step, rank, name, f"rank {rank}'s {seen}", remedy, figures
    )


def _hashes(slots: Slots) -> dict[str, Any]:
    return {key: fingerprint(v) if torch.is_tensor(v) else v for key, v in slots.items() if key != _GRADIENT}


def _copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


def _flat(value: Any) -> Any:
    return value.reshape(-1) if torch.is_tensor(value) and value.dim() else value


def _distance(left: Any, right: Any) -> float:
    return float((torch.as_tensor(left).double() - right).norm())


def _chunks(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    chunk: list[str] = []
    for name, size in sizes.items():
        if chunk and sum(map(sizes.__getitem__, chunk)) + size > _ELEMENTS_AT_ONCE:
            yield chunk
            chunk = []
        chunk.append(name)
    yield chunk
