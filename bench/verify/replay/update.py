"""The optimizer's step, replayed from the delivered gradient.

Not from the true mean: Adam turns a rounding error in a gradient near zero into a whole step.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.backends.engine import Engine
from bench.records import Cause
from bench.state.norms import total_norm
from bench.training.recipe import Recipe
from bench.verify.fingerprints import fingerprint
from bench.verify.observations import Stage, Violation

_ELEMENTS_AT_ONCE = 1 << 20


class StateHashes(NamedTuple):
    """Of one trainable parameter."""

    weight: int
    optimizer: list[int]


def state_hashes(engine: Engine) -> dict[str, StateHashes]:
    parameters = engine.full_parameters()
    return {name: _hashes(parameters[name], state) for name, state in engine.full_optimizer_state().items()}


def replay_update(engine: Engine, recipe: Recipe, rates: Sequence[float]) -> dict[str, StateHashes]:
    """What a fresh optimizer would leave. `rates` has one for all tensors, or one for each."""
    parameters, gradients, states = (
        engine.full_parameters(),
        engine.full_gradients(),
        engine.full_optimizer_state(),
    )
    norm = total_norm(gradients.values()) if recipe.clip is not None else None
    expected: dict[str, StateHashes] = {}
    rate = itertools.cycle(rates)
    for names in _groups({name: parameters[name].numel() for name in gradients}):
        copies = {name: parameters[name].detach().clone() for name in names}
        fresh = recipe.build_optimizer(list(copies.values()))
        for settings in fresh.param_groups:
            settings["lr"] = next(rate)
        for name, copy in copies.items():
            copy.grad = None if (gradient := gradients[name]) is None else gradient.clone()
            fresh.state[copy] = {
                key: v.clone() if torch.is_tensor(v) else v for key, v in states[name].items()
            }
        if recipe.clip is not None and norm is not None:
            nn.utils.clip_grads_with_norm_(list(copies.values()), recipe.clip, norm)
        fresh.step()
        expected |= {name: _hashes(copy, fresh.state.get(copy, {})) for name, copy in copies.items()}
        fresh.state.clear()  # an optimizer is freed only by the cycle collector, so empty it now
        fresh.param_groups.clear()
    return expected


def check_untouched(
    engine: Engine, expected: Mapping[str, StateHashes], step: int, rank: int
) -> Iterator[Violation]:
    for name, now in state_hashes(engine).items():
        if now != expected[name]:
            what = name if now.weight != expected[name].weight else f"optimizer state for {name}"
            seen = f"rank {rank}'s {what} changed before the update."
            remedy = "Nothing in the forward pass, the backward pass or the exchange should step or reset it."
            yield Violation(Stage.UPDATE, Cause.OPTIMIZER_UPDATE, step, rank, name, seen, remedy)
            return


def check_update(
    engine: Engine, expected: Mapping[str, StateHashes], step: int, rank: int
) -> Iterator[Violation]:
    for name, now in state_hashes(engine).items():
        if now != expected[name]:
            seen = (
                f"rank {rank}'s update of {name} is not what the optimizer makes of the delivered gradient."
            )
            remedy = "Look at its settings, and at whatever runs between exchange and update."
            yield Violation(Stage.UPDATE, Cause.OPTIMIZER_UPDATE, step, rank, name, seen, remedy)
            return


def _hashes(parameter: Tensor, state: Mapping[str, Any]) -> StateHashes:
    tensors = (state[key] for key in sorted(state) if torch.is_tensor(state[key]))
    return StateHashes(fingerprint(parameter), list(map(fingerprint, tensors)))


def _groups(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    group: list[str] = []
    for name, size in sizes.items():
        if group and sum(map(sizes.__getitem__, group)) + size > _ELEMENTS_AT_ONCE:
            yield group
            group = []
        group.append(name)
    yield group
