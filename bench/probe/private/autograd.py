"""The autograd engine, the nodes of its graph, the hooks on gradients, and gradient clipping."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.nn.utils import clip_grad

# `backward` and `grad` both call it, with the outputs and their gradients first. Only `backward` passes
# `accumulate_grad=True`.
RUN_ENGINE = (torch.autograd, "_engine_run_backward")
# `clip_grad_norm_` scales the gradients by this name, and not by the public `clip_grads_with_norm_`.
SCALE_GRADIENTS = (clip_grad, "_clip_grads_with_norm_")

_REDUCTION_MEAN = 1  # at::Reduction::Mean


def second_operand(node: Any) -> torch.Tensor | None:
    """Return what a product's or a quotient's node saved as its second operand.

    Return None if a hook has packed it, since reading it could run a checkpoint's forward pass.
    """
    return None if node._raw_saved_other.unpack_hook else torch.as_tensor(node._saved_other)


def elements_averaged(node: Any) -> int:
    """Return the number of elements in the input of a mean's node."""
    return int(node._saved_self_sym_numel)


def is_mean_loss(node: Any) -> bool:
    """Return whether a node is one of torch's losses with `reduction="mean"`. Other nodes save none."""
    return hasattr(node, "_saved_reduction") and node._saved_reduction == _REDUCTION_MEAN


class HookTables(NamedTuple):
    """A tensor's own tables of gradient hooks, each by its handle's id. Clearing one removes its hooks."""

    before_accumulation: dict[int, Callable[..., Any]]
    after_accumulation: dict[int, Callable[..., Any]]


def hook_tables(tensor: torch.Tensor) -> HookTables:
    return HookTables(tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {})


def is_engine_running() -> bool:
    """Return whether this thread is inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def unseen_writes(tensors: tuple[torch.Tensor, ...]) -> AbstractContextManager[None]:
    """Return a context in which autograd does not notice that these tensors are changed in place."""
    return torch.autograd._unsafe_preserve_version_counter(tensors)


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """Have the backward pass that this thread is in end with a call. A pass that raises only drops it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def at_end_of_whole_pass(callback: Callable[[], None]) -> None:
    """Have a backward pass end with a call, but not the pass that a reentrant checkpoint nests within it."""

    def end() -> None:
        outer = torch._C._current_autograd_node()
        if outer is None or "Checkpoint" not in outer.name():
            callback()
            return

        def go_on(*_: object) -> None:
            handle.remove()
            at_end_of_whole_pass(callback)

        handle = outer.register_hook(go_on)

    at_end_of_pass(end)


def is_accumulating() -> bool:
    """Return whether the pass that this thread is in is a plain `backward`, for all leaves."""
    return bool(torch.autograd._is_checkpoint_valid())
