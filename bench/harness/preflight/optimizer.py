"""The user's optimizer and scheduler: whether they work, and how much of the model an update reads.

A replay repeats an update from the optimizer's state, and a sharding backend gives an optimizer only parts of
tensors. So a spare optimizer repeats a few updates on half tensors, on single tensors and on the whole model.
The least with which it succeeds is the optimizer's `Reach`.
"""

import numbers
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.config.factories import user_code_errors
from bench.errors import BadInput, Inapplicable
from bench.harness.preflight.child import Trial
from bench.harness.preflight.sparse import give_random_gradients
from bench.harness.recipe import Reach, Schedule
from bench.system.tensors import named_trainable
from bench.system.tensors.updates import retargeted

# In each step of the trial, the spare optimizer's counters outside its state are set to this. That reveals a
# counter which has an effect only in every k-th step, or from the k-th on.
_COUNTS = (None, None, -1, 10**9)
_MOST_SCHEDULED_STEPS = 10_000
_TOLERANCE = 1e-4  # of an update


def try_recipe(trial: Trial, model: nn.Module) -> Reach:
    """Refuse an optimizer or a scheduler that the run cannot use. This spoils the model's weights."""
    config = trial.config
    recipe = trial.recipe
    factory = recipe.optimizer_factory
    sharding = trial.backend.sharding
    schedule = Schedule(recipe, trial.plan, model)
    fix = "It must step() without a metric, and without the optimizer's parameters or state"
    with user_code_errors(f"{recipe.scheduler_factory} failed", fix):
        schedule.settings(min(trial.plan.total_steps, _MOST_SCHEDULED_STEPS) - 1, [1])
    if not factory:
        return Reach.ELEMENT
    if config.lr is not None and (not factory.takes("lr") or "lr" in (factory.args or ())):
        raise BadInput(
            f"lr={config.lr} would have no effect: {factory} takes no lr, or has it in args. Leave it out."
        )
    optimizer = recipe.build_optimizer(model)
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    trainable = list(named_trainable(model).values())
    if held != set(trainable):
        misplaced = (name for name, p in model.named_parameters() if (p in held) != p.requires_grad)
        odd = next(misplaced, "a tensor that is not the model's")
        raise BadInput(
            f"{factory} must hold just the model's trainable parameters, and differs in {odd}. Have the "
            "model's factory freeze what is not to train."
        )
    with user_code_errors(f"{factory} failed in step()", "It must work without a closure"):
        give_gradients = partial(give_random_gradients, trial, model)
        reach = _reach(optimizer, recipe.build_optimizer(model), trainable, give_gradients)
    if reach is None:
        if config.check == "none" and not config.checkpoint_every and not sharding.stage:
            return Reach.MODEL  # Nothing in this run will repeat an update.
        raise BadInput(
            f"{factory} gives another update when one is repeated from its state. Keep all that it remembers "
            "as tensors and numbers in optimizer.state[p], or use check=none, without sharding or "
            "checkpoints."
        )
    too_much = f"in an update, of which backend={config.backend.name} gives a rank only a part"
    if sharding.stage and reach == Reach.MODEL:
        raise Inapplicable(f"{factory} reads the whole model {too_much}. Use backend=ddp.")
    if sharding.stage and sharding.scatters and reach == Reach.TENSOR:
        raise Inapplicable(f"{factory} reads the whole tensors {too_much}. Use backend=zero.")
    return reach


def _reach(
    optimizer: Optimizer, spare: Optimizer, parameters: Sequence[Tensor], give_gradients: Callable[[], None]
) -> Reach | None:
    """Return the least that `spare` must be given to repeat the updates, or None if nothing is enough."""
    ways: dict[Reach, Callable[[], list[Tensor]]] = {
        Reach.ELEMENT: lambda: [
            torch.cat([_repeated(optimizer, spare, [p], half)[0] for half in (0, 1)]) for p in parameters
        ],
        Reach.TENSOR: lambda: [_repeated(optimizer, spare, [p])[0] for p in parameters],
        Reach.MODEL: lambda: _repeated(optimizer, spare, parameters),
    }
    for count in _COUNTS:
        if count:
            _set_counters(spare, optimizer, count)
        give_gradients()
        before = [parameter.detach().flatten().clone() for parameter in parameters]
        repeats = {}
        for reach, way in ways.items():
            with suppress(Exception):  # The optimizer's state may not fit a part of a tensor.
                repeats[reach] = way()
        optimizer.step()
        after = [parameter.detach().flatten() for parameter in parameters]
        ways = {
            reach: ways[reach] for reach in repeats if all(map(_is_repeated, before, after, repeats[reach]))
        }
    if not all(torch.is_tensor(key) for key in optimizer.state):
        return None
    values = (value for state in optimizer.state.values() for value in state.values())
    is_plain = all(isinstance(value, Tensor | numbers.Real | None) for value in values)
    return min(ways, default=None) if is_plain else None


def _set_counters(spare: Optimizer, stepped: Optimizer, count: int) -> None:
    """Set those whole numbers of `spare` and its groups that stepping has changed in the other optimizer."""
    for ours, theirs in zip(*([vars(o), *o.param_groups] for o in (spare, stepped)), strict=True):
        ours |= {key: count for key, value in theirs.items() if type(value) is int and ours.get(key) != value}


def _repeated(
    optimizer: Optimizer, spare: Optimizer, parameters: Sequence[Tensor], half: int | None = None
) -> list[Tensor]:
    """Return the flat weights that `spare` makes of copies of these parameters, or of one half of each."""

    def copied(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        if half is not None and value.dim():
            value = value.flatten().tensor_split(2)[half]
        return value.detach().clone()

    copies = {p: copied(p if half is None else p.flatten()) for p in parameters}
    fresh = retargeted(spare, copies)
    for parameter, copy in copies.items():
        assert parameter.grad is not None
        copy.grad = copied(parameter.grad if half is None else parameter.grad.flatten())
        fresh.state[copy] = {key: copied(value) for key, value in optimizer.state.get(parameter, {}).items()}
    fresh.step()
    return [copy.flatten() for copy in copies.values()]


def _is_repeated(before: Tensor, after: Tensor, repeated: Tensor) -> bool:
    rounding = torch.finfo(after.dtype).eps * after.norm()
    return bool((repeated - after).norm() <= _TOLERANCE * (after - before).norm() + rounding)
