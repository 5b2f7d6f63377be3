"""What the probe knows of `bench.parallelize`. As with the frameworks, it goes by names and imports nothing.

The wrapper passes for DDP, and has its `module`. But an update may be left to the next forward pass, in which
case whoever reads a gradient first waits for it. A listener that reads the gradients before an update
therefore sees what it would see under DDP, and its step does not cross the barrier.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.probe.private.optimizers import hooks_before_step

ENTRY = "bench.parallel.wrapper.entry"  # the module that makes the wrappers
_METHODS = "bench.parallel.swap.methods"
BYTEPS_BUILDER = "bench.parallel.byteps.builder"
_STEP_HOOK = ("bench.parallel.wrapper.stepping", "StepHook")


@dataclass(frozen=True)
class ExchangeStrategy:
    """How one model's gradients are really exchanged."""

    backend: str
    transport: str
    is_ordered: bool
    is_compressed: bool  # to float16
    may_cross: bool  # the barrier, here or on a cluster
    maker: str = "bench.parallelize"

    @property
    def is_method(self) -> bool:
        """Whether it sends less than the whole gradient by a method of its own."""
        return self.backend in ("topk", "local_sgd")

    def __str__(self) -> str:
        if self.is_method:
            return f"The exchange was that of {self.maker}: {self.backend}, which is lossy."
        sums = "in float16" if self.is_compressed else "in rank order" if self.is_ordered else "in any order"
        way = f" over {self.transport}" if self.backend == "bucketed" else ""
        return f"The exchange was that of {self.maker}: {self.backend}{way}, adding {sums}."


def is_parallelized(module: nn.Module) -> bool:
    return type(module).__name__ == "Parallelized" and type(module).__module__.startswith("bench.")


def strategies(parameters: Iterable[Tensor] | None = None) -> list[ExchangeStrategy]:
    """Return the strategy of each wrapper that has any of these parameters, or of all, in a fixed order."""
    wanted = None if parameters is None else set(parameters)
    found = {
        ExchangeStrategy(
            backend=wrapper.settings["backend"],
            transport=wrapper.passes.options.transport,
            is_ordered=wrapper.passes.options.ordered,
            is_compressed=wrapper.settings["compression"] == "fp16",
            may_cross=wrapper.settings["cross_barrier"] is not False,
            maker=wrapper.maker,
        )
        for wrapper in _wrappers()
        if wanted is None or not wanted.isdisjoint(wrapper.parameters())
    }
    for exchange in getattr(sys.modules.get(_METHODS), "exchanges", ()):
        if wanted is None or not wanted.isdisjoint(exchange.parameters):
            maker = exchange.wording.backend
            found.add(ExchangeStrategy(exchange.backend, exchange.transport, False, False, False, maker))
    return sorted(found, key=repr)


def wait_for_exchanges() -> None:
    """Wait until every wrapper has the gradients that its last backward pass has sent for."""
    for wrapper in _wrappers():
        for parameter in wrapper.parameters():
            _ = parameter.grad


def may_put_off_updates(optimizer: Optimizer) -> bool:
    """Return whether the wrapper's hook is the optimizer's only one. Any other would keep the barrier."""
    kinds = [type(hook) for hook in hooks_before_step(optimizer).values()]
    return [(kind.__module__, kind.__name__) for kind in kinds] == [_STEP_HOOK]


def _wrappers() -> list[Any]:
    """Return the wrappers that train."""
    entry = sys.modules.get(ENTRY)
    return [wrapper for wrapper in entry.wrappers if wrapper.passes] if entry else []
