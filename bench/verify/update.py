"""The optimizer's step, replayed from the delivered gradient.

Not from the true mean: Adam turns a rounding error in a gradient near zero into a whole step.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.records import Cause, Finding
from bench.training.norms import total_norm
from bench.training.recipe import Recipe
from bench.verify.fingerprints import fingerprints

_ELEMENTS_AT_ONCE = 1 << 20
Outcome = list[int | None]


def foresee_update(
    parameters: Sequence[Tensor], optimizer: Optimizer, recipe: Recipe, rates: Sequence[float]
) -> list[Outcome]:
    """The `outcomes` that a fresh optimizer would leave. `rates` has one for all tensors, or one for each."""
    norm = total_norm(p.grad for p in parameters) if recipe.clip is not None else None
    foreseen, rate = [], itertools.cycle(rates)
    for group in _groups(parameters):
        copies = [parameter.detach().clone() for parameter in group]
        fresh = recipe.build_optimizer(copies)
        for settings in fresh.param_groups:
            settings["lr"] = next(rate)
        for parameter, copy in zip(group, copies, strict=True):
            copy.grad = None if parameter.grad is None else parameter.grad.clone()
            state = optimizer.state.get(parameter, {})
            fresh.state[copy] = {key: v.clone() if torch.is_tensor(v) else v for key, v in state.items()}
        if recipe.clip is not None and norm is not None:
            nn.utils.clip_grads_with_norm_(copies, recipe.clip, norm)
        fresh.step()
        foreseen += outcomes(copies, fresh)
        fresh.state.clear()  # an optimizer is freed only by the cycle collector, so empty it now
        fresh.param_groups.clear()
    return foreseen


def outcomes(parameters: Iterable[Tensor], optimizer: Optimizer) -> list[Outcome]:
    """Fingerprints of each parameter and its optimizer state."""
    return [_outcome(parameter, optimizer.state.get(parameter, {})) for parameter in parameters]


def check_untouched(
    named: Mapping[str, Tensor], optimizer: Optimizer, at_start: list[Outcome], step: int, rank: int
) -> Finding | None:
    for name, before, now in zip(named, at_start, outcomes(named.values(), optimizer), strict=True):
        if before != now:
            what = name if before[0] != now[0] else f"optimizer state for {name}"
            message = (
                f"at step {step} rank {rank}'s {what} changed before the update. "
                "Nothing in the forward pass, the backward pass or the exchange should step or reset it."
            )
            return Finding(Cause.OPTIMIZER_UPDATE, step, rank, name, message)
    return None


def check_update(
    named: Mapping[str, Tensor], optimizer: Optimizer, foreseen: list[Outcome], step: int, rank: int
) -> Finding | None:
    for name, expected, now in zip(named, foreseen, outcomes(named.values(), optimizer), strict=True):
        if now != expected:
            message = (
                f"at step {step} rank {rank}'s update of {name} is not what the optimizer makes of the "
                "delivered gradient. Look at its settings, and at whatever runs between exchange and update."
            )
            return Finding(Cause.OPTIMIZER_UPDATE, step, rank, name, message)
    return None


def _outcome(parameter: Tensor, state: Mapping[str, Any]) -> Outcome:
    return fingerprints([parameter, *(state[key] for key in sorted(state) if torch.is_tensor(state[key]))])


def _groups(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    for parameter in parameters:
        if group and sum(p.numel() for p in group) + parameter.numel() > _ELEMENTS_AT_ONCE:
            yield group
            group = []
        group.append(parameter)
    yield group
