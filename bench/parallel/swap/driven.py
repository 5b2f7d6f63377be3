"""Any `Engine` in the reducer's place. Hooks make the calls that engine.py asks of a loop.

A micro-batch begins with a forward pass, or else with a backward pass that has gone round the wrapper. It
ends with the backward pass, and is the step's last if DDP has asked for an exchange. The script's own
optimizer makes the update.
"""

import contextvars
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bench.errors import RunFailure
from bench.parallel.engine import Engine
from bench.parallel.swap.exchange import OwnExchange, Wording
from bench.parallel.wrapper.passes import follow, weakly
from bench.probe.private.autograd import at_end_of_whole_pass
from bench.probe.private.compiler import cutting_graphs, uncompiled, uncompiled_itself
from bench.system.processes import at_exit, is_ending_with_error


class DrivenExchange(OwnExchange):
    """Drives the engine that `make_engine` returns. It lasts as long as the process, as its hooks may."""

    def __init__(
        self, wording: Wording, module: nn.Module, make_engine: Callable[[], Engine], find_unused: bool
    ) -> None:
        super().__init__(wording)
        self._module = module
        self._make_engine = make_engine
        self._engine: Engine | None = None
        self._find_unused = find_unused
        self._trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        # The caller's group for bookkeeping, which the script's threads would not know.
        self._context = contextvars.copy_context()
        self._is_asked = False  # for an exchange, by DDP
        self._micro_batch = ExitStack()
        self._is_last: bool | None = None  # None between two micro-batches
        # Of the backward pass that is under way. autograd holds its ending for as long as it runs.
        self._ending: Callable[[], object] = lambda: None
        self._has_gradients = False
        self.has_own_gradients = False  # from a pass that no exchange has followed
        self._on_begin, self._on_end = weakly(self._begin_pass), weakly(self._end_pass)
        for parameter in self._trainable.values():
            parameter.register_hook(self._on_begin)  # before any hook of the engine's has the gradient
            parameter.register_post_accumulate_grad_hook(weakly(self._see_gradient))

    def start(self) -> Engine:
        """Return the engine, which all ranks make together at the first call."""
        if not self._engine:
            self._engine = self._context.copy().run(self._make_engine)
            at_exit(self._close)
        return self._engine

    @uncompiled_itself
    def forward(self, wrapper: DistributedDataParallel, /, *inputs: Any, **named: Any) -> Any:
        model = self._before_forward(wrapper.require_backward_grad_sync)
        with cutting_graphs(wrapper):
            output = model(*inputs, **named)
        uncompiled(follow)(output, self._on_begin)
        return output

    def expect_backward(self, outputs: list[Tensor]) -> None:
        self._is_asked = True

    @uncompiled
    def _before_forward(self, will_be_asked: bool) -> Callable[..., Any]:
        """Return what to call. An evaluation, or a pass that a checkpoint repeats, goes round the engine."""
        if not torch.is_grad_enabled() or self._ending():
            return self._module
        self._begin_micro_batch(is_last=will_be_asked or self._is_asked)
        return self.start().model

    def _begin_micro_batch(self, is_last: bool) -> None:
        if is_last != self._is_last:
            self._micro_batch.close()
            self._micro_batch.enter_context(self.start().accumulating(last=is_last))
            self._is_last = is_last

    def _begin_pass(self, _: object) -> None:
        if not self._ending():
            ending = partial(self._on_end, None)
            self._ending = weakref.ref(ending)
            at_end_of_whole_pass(ending)
            self._has_gradients = False
            self._begin_micro_batch(is_last=self._is_asked)

    def _see_gradient(self, _: object) -> None:
        self._has_gradients = True

    def _end_pass(self, _: object) -> None:
        self._ending = lambda: None
        if not self._has_gradients:  # `autograd.grad` gives none, nor does a frozen model get any
            return
        self._micro_batch.close()
        self._is_last = None
        self.has_own_gradients = not self._is_asked
        if self._is_asked:
            self._is_asked = False
            self._refuse_unused()
            self._context.copy().run(self.start().finish_gradients)

    def _refuse_unused(self) -> None:
        """Fail as DDP does. The engine would give such a parameter zeros, with which decay would move it."""
        for name, parameter in () if self._find_unused else self._trainable.items():
            if parameter.grad is None:
                raise RunFailure(
                    f"{name} got no gradient in this step. Give DDP find_unused_parameters=True."
                )

    def _close(self) -> None:
        if not is_ending_with_error():  # closing may wait for the other ranks, which then never come
            self.start().close()
