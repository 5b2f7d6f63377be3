"""What FSDP and DeepSpeed leave to the script: the buffers, and that all ranks call the same blocks."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from bench.errors import RunFailure
from bench.parallel.engine import Engine, EngineConfig
from bench.parallel.transport import TorchTransport
from bench.system.tensors.buffers import named_buffers


class ShardedEngine(Engine):
    """The base of the engines whose library leaves each rank only a shard of the gradient."""

    def __init__(self, module: nn.Module, options: EngineConfig) -> None:
        super().__init__(module)
        self._options = options
        self._transport = TorchTransport(options)
        self._in_step = False
        self._blocks_to_come: Iterator[str] | None = None  # during a forward pass

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        if not self._in_step and self._options.broadcast_buffers:
            self._transport.broadcast_all(named_buffers(self._module).values(), "buffers")
        self._in_step = True
        self._blocks_to_come = iter(self._options.blocks)
        self._before_pass(last)
        yield

    def backward(self, loss: Tensor) -> None:
        self._expect_block(None)
        self._blocks_to_come = None
        self._backward(loss)

    def finish_gradients(self) -> None:
        self._in_step = False

    @abstractmethod
    def _before_pass(self, last: bool) -> None:
        """Tell the library whether this pass is the step's last."""

    @abstractmethod
    def _backward(self, loss: Tensor) -> None: ...

    def _guard_blocks(self) -> None:
        """Hook the blocks. Call it once the library's hooks are on them, so that ours go in front."""
        for path in set(self._options.blocks):
            block = self._module.get_submodule(path)
            block.register_forward_pre_hook(partial(self._expect_block, path), prepend=True)

    def _expect_block(self, path: str | None, *_: object) -> None:
        """Fail unless this block comes next. Ranks that gather different ones would hang, or mix weights."""
        if self._blocks_to_come is None:
            return
        expected = next(self._blocks_to_come, None)
        if path != expected:
            now = f"called {path}" if path else "ended its pass"
            before = f"called {expected}" if expected else "ended"
            raise RunFailure(
                f"the model {now} where it had so far {before}. Ranks that share the parameters must all "
                "call the same blocks: use backend=zero"
            )
