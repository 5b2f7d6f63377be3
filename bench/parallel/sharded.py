"""What FSDP and DeepSpeed leave to the script: the buffers, and that all ranks call the same blocks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from bench.errors import RunFailure
from bench.parallel.base import BaseEngine
from bench.parallel.engine import EngineConfig
from bench.parallel.manual import TorchTransport
from bench.parallel.tensors import broadcast
from bench.system.tensors.buffers import named_buffers


class ShardedEngine(BaseEngine):
    def __init__(self, module: nn.Module, options: EngineConfig) -> None:
        super().__init__(module)
        self._options = options
        self._transport = TorchTransport(options)
        self._in_step = False
        self._blocks_to_come: Iterator[str] | None = None  # during a forward pass

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        broadcast(tensors, lambda flat: self._transport.broadcast(flat, ""))

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        if not self._in_step and self._options.broadcast_buffers:
            self._broadcast(named_buffers(self._module).values())
        self._in_step, self._blocks_to_come = True, iter(self._options.blocks)
        self._before_pass(last)
        yield

    def backward(self, loss: Tensor) -> None:
        self._expect_block(None)
        self._blocks_to_come = None
        self._backward(loss)

    def finish_gradients(self) -> None:
        self._in_step = False

    def _before_pass(self, last: bool) -> None:
        raise NotImplementedError

    def _backward(self, loss: Tensor) -> None:
        raise NotImplementedError

    def _guard_blocks(self) -> None:
        """After the library's hooks are on them, so that these go in front."""
        for path in set(self._options.blocks):
            block = self._module.get_submodule(path)
            block.register_forward_pre_hook(partial(self._expect_block, path), prepend=True)

    def _expect_block(self, path: str | None, *_: object) -> None:
        """Ranks that gather different blocks would wait for ever, or mix their weights."""
        if self._blocks_to_come and (expected := next(self._blocks_to_come, None)) != path:
            raise RunFailure(
                f"the model {f'called {path}' if path else 'ended its pass'} where it had so far "
                f"{f'called {expected}' if expected else 'ended'}. Ranks that share the parameters must all "
                "call the same blocks: use backend=zero"
            )
