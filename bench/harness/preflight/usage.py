"""Which parameters and blocks a model's passes use. Ranks that share the parameters must all use the same."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench.harness.workloads.blocks import find_blocks
from bench.harness.workloads.plan import MicroBatch
from bench.system.tensors.batches import tensors_in


class Usage(NamedTuple):
    blocks: tuple[str, ...]  # as every pass calls them; none if the passes differ
    sometimes_unused: list[str]
    never_used: list[str]


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, blocks: Sequence[str]) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.leaky: set[str] = set()  # a parameter of theirs was used while they were not running
        self.running: str | None = None
        self._blocks = {path: model.get_submodule(path) for path in blocks}
        self._homes = {id(p): path for path, block in self._blocks.items() for p in block.parameters()}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for path, block in self._blocks.items():
                hooks.enter_context(block.register_forward_pre_hook(partial(self.enter, path), prepend=True))
                hooks.enter_context(block.register_forward_hook(self.leave))
            yield

    def enter(self, path: str, *_: object) -> None:
        self.calls.append(path)
        self.running = path

    def leave(self, *_: object) -> None:
        self.running = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if next(tensors_in(result), None) is not None:  # to ask for a weight's type or shape is no use of it
            homes = {self._homes.get(id(tensor)) for tensor in tensors_in([args, kwargs])}
            self.leaky |= {home for home in homes if home and home != self.running}
        return result


def usage_of(
    model: nn.Module,
    batches: Sequence[MicroBatch],
    loss: Callable[[MicroBatch], Tensor],
    test: Callable[[], None],
    has_blocks: bool,
) -> Usage:
    blocks = find_blocks(model) if has_blocks else ()
    tracer, orders, used = _Tracer(model, blocks), set(), []
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for batch in batches:
        model.zero_grad()
        with tracer.tracing():
            value = loss(batch)
        value.backward()
        orders.add(tuple(tracer.calls))
        tracer.calls = []
        used.append({name for name, parameter in named.items() if parameter.grad is not None})
    model.zero_grad()
    with tracer.tracing():
        test()
    ever, always = set.union(*used), set.intersection(*used)
    return Usage(
        tuple(path for path in orders.pop() if path not in tracer.leaky) if len(orders) == 1 else (),
        [name for name in named if name in ever - always],
        [name for name in named if name not in ever],
    )
