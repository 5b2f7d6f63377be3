"""The patches by which each new DDP wrapper gets the chosen backend. They stay for the process's life."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from bench.parallel.swap import optimizers
from bench.parallel.swap.exchange import OwnExchange, ScriptExchange, Swapped
from bench.probe.private.compiler import uncompiled, uncompiled_itself
from bench.probe.private.reducer import REGISTER_BUILT_IN_HOOK, RUN_MODULE, replace_reducer, updates_weights
from bench.system.patching import around

Original = Callable[..., Any]


@dataclass(frozen=True)
class Choice:
    """The backend for the wrappers that are made from now on."""

    make_exchange: Callable[[DistributedDataParallel], ScriptExchange]  # All ranks call it together.
    on_swapped: Callable[[Swapped], None] = lambda swapped: None
    bucket_mb: float | None = None  # for DDP's own reducer


_choices: list[Choice | None] = [None]  # The last one holds. None leaves DDP alone.
_exchanges: weakref.WeakKeyDictionary[DistributedDataParallel, ScriptExchange] = weakref.WeakKeyDictionary()
_copies: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()  # that have yet to train


def choose(choice: Choice) -> None:
    """Have each DDP wrapper that is made from now on get this backend, in place of any earlier choice."""
    _patch_ddp()
    _choices[:] = [choice]


def with_choice(choice: Choice | None, make: Callable[[], Any]) -> Any:
    """Return what `make` makes under another choice, or under none, with which DDP is torch's."""
    _patch_ddp()
    _choices.append(choice)
    try:
        return make()
    finally:
        _choices.pop()


@cache
def _patch_ddp() -> None:
    optimizers.track()
    around(DistributedDataParallel, "__init__")(_construct)
    around(DistributedDataParallel, "__setstate__")(_copy)
    around(DistributedDataParallel, "register_comm_hook")(_register_hook)
    around(DistributedDataParallel, REGISTER_BUILT_IN_HOOK)(_register_built_in_hook)
    around(Join, "__init__")(_join)
    run_module = getattr(DistributedDataParallel, RUN_MODULE)

    # Not by `around`, whose own function the compiler would trace.
    @uncompiled_itself
    def run(wrapper: DistributedDataParallel, /, *inputs: Any, **named: Any) -> Any:
        exchange = _own_exchange(wrapper)
        return (
            exchange.forward(wrapper, *inputs, **named) if exchange else run_module(wrapper, *inputs, **named)
        )

    setattr(DistributedDataParallel, RUN_MODULE, run)


def _construct(original: Original, wrapper: DistributedDataParallel, *arguments: Any, **named: Any) -> None:
    choice = _choices[-1]
    given = inspect.signature(original).bind(wrapper, *arguments, **named)
    if choice and choice.bucket_mb:
        given.arguments["bucket_cap_mb"] = choice.bucket_mb
        given.arguments.pop("bucket_cap_mb_list", None)
    original(*given.args, **given.kwargs)
    if choice:
        _swap(wrapper, choice)


def _swap(wrapper: DistributedDataParallel, choice: Choice) -> None:
    exchange = choice.make_exchange(wrapper)
    if isinstance(exchange, OwnExchange):
        replace_reducer(wrapper, exchange)
    _exchanges[wrapper] = exchange
    choice.on_swapped(Swapped(wrapper, exchange))


def _copy(original: Original, wrapper: DistributedDataParallel, state: dict[str, Any]) -> None:
    """Put a copy's swap off until it trains. That takes all ranks, and one alone may keep an average."""
    original(wrapper, state)
    if _choices[-1]:
        _copies.add(wrapper)


@uncompiled
def _own_exchange(wrapper: DistributedDataParallel) -> OwnExchange | None:
    """Return what has taken the reducer's place, if anything, as a forward pass begins."""
    choice = _choices[-1]
    may_be_due = choice and wrapper in _copies and torch.is_grad_enabled()
    if choice and may_be_due and any(parameter.requires_grad for parameter in wrapper.parameters()):
        _copies.remove(wrapper)
        _swap(wrapper, choice)
    exchange = _exchanges.get(wrapper)
    return exchange if isinstance(exchange, OwnExchange) else None


def _register_hook(original: Original, wrapper: DistributedDataParallel, state: object, hook: Any) -> None:
    exchange = _exchanges.get(wrapper)
    if exchange and not exchange.keeps_hook and updates_weights(hook):
        raise exchange.wording.refusal("its communication hook steps the optimizer. Step after backward()")
    if not exchange or exchange.keeps_hook:
        original(wrapper, state, hook)
    if exchange:
        exchange.see_hook(getattr(hook, "__name__", type(hook).__name__), state)


def _register_built_in_hook(
    original: Original, wrapper: DistributedDataParallel, comm_hook_type: Any
) -> None:
    exchange = _exchanges.get(wrapper)
    if not exchange or exchange.keeps_hook:
        original(wrapper, comm_hook_type)
    if exchange:
        exchange.see_hook(comm_hook_type.name.lower(), None)


def _join(
    original: Original, join: Join, joinables: Any, enable: bool = True, *more: Any, **named: Any
) -> None:
    for joinable in joinables if enable else ():
        exchange = _exchanges.get(joinable)
        if isinstance(exchange, OwnExchange):
            raise exchange.wording.refusal(
                "the script calls join(), and all ranks must make equally many steps. Give them equally many "
                "batches, as DistributedSampler does"
            )
    original(join, joinables, enable, *more, **named)
