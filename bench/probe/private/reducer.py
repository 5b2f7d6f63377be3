"""DDP's reducer, which is the part that exchanges gradients, and a stand-in for it.

DDP calls `reducer.prepare_for_backward` after each forward pass whose backward pass is to exchange. So do
Lightning's manual optimization, Accelerate and subclasses with a `forward` of their own. All the rest of DDP,
such as moving the inputs and broadcasting the buffers, needs no reducer.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# DDP's method that calls its module, and the one that registers a communication hook written in C++.
RUN_MODULE = "_run_ddp_forward"
REGISTER_BUILT_IN_HOOK = "_register_builtin_comm_hook"


class Successor(Protocol):
    """What exchanges the gradients in the reducer's place."""

    def expect_backward(self, outputs: list[torch.Tensor]) -> None:
        """Have the next backward pass that gives the model a gradient end with an exchange."""

    def refuse(self, name: str) -> Exception:
        """Return the error for a use of the reducer's attribute of that name."""


class _ReducerStandIn:
    """Stands for the reducer and its logger, and ignores the calls that only tend their buckets and logs."""

    def __init__(self, successor: Successor) -> None:
        self.successor = successor

    @torch._disable_dynamo
    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        self.successor.expect_backward(outputs)

    def _ignore(self, *_: object) -> bool:
        return False

    prepare_for_forward = _rebuild_buckets = _delay_all_reduce = _set_static_graph = _ignore
    _check_reducer_finalized = set_runtime_stats_and_log = set_error_and_log = _ignore

    def _get_ddp_logging_data(self) -> object:
        return SimpleNamespace(strs_map={}, ints_map={})

    def __getattr__(self, name: str) -> Any:
        raise self.successor.refuse(name) if name in dir(dist.Reducer) else AttributeError(name)


def replace_reducer(wrapper: DistributedDataParallel, successor: Successor) -> None:
    """Free the wrapper's reducer, with its buckets and hooks, and have `successor` told in its place."""
    wrapper._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = cast(Any, _ReducerStandIn(successor))


def bound_to_reducer(wrapper: DistributedDataParallel) -> Iterator[str]:
    """Yield what the wrapper has been asked for that only its own reducer and hooks can do."""
    if wrapper.mixed_precision is not None:
        yield "mixed_precision"
    if wrapper._delay_all_reduce_params:
        yield "delay_all_reduce_named_params"
    if wrapper._use_python_reducer:
        yield 'optimize_ddp="python_reducer"'
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in wrapper.parameters()):
        yield "an optimizer in the backward pass"


def updates_weights(hook: Callable[..., Any]) -> bool:
    """Return whether it is one of torch's communication hooks that also step the optimizer."""
    return str(getattr(hook, "__module__", "")).endswith((".optimizer_overlap_hooks", ".ddp_zero_hook"))
