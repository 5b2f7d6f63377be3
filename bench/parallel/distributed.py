"""What a backend must do besides its exchange, so that the ranks' models stay equal."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from torch import Tensor, nn

from bench.errors import RunFailure
from bench.parallel.engine import Engine, EngineConfig
from bench.parallel.gradients import drop_unused_gradients
from bench.parallel.transport import Transport
from bench.system.tensors.buffers import named_buffers


class DistributedEngine(Engine):
    """Broadcasts rank 0's buffers as each step begins. A subclass makes the optimizer and the exchange."""

    def __init__(self, module: nn.Module, options: EngineConfig, transport: Transport) -> None:
        super().__init__(module, options)
        self._transport = transport
        self._in_step = False
        self._in_last_pass = False  # stays so until the exchange is over

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        self._begin_step()
        self._in_last_pass = last
        return nullcontext()

    def finish_gradients(self) -> None:
        self._begin_step()  # a rank without a micro-batch has yet to join the broadcast
        self._exchange()
        self._in_step = self._in_last_pass = False

    def close(self) -> None:
        self._transport.close()

    @abstractmethod
    def _exchange(self) -> None:
        """Replace this rank's gradients with the mean over all ranks."""

    def _begin_step(self) -> None:
        if not self._in_step and self._options.broadcast_buffers:
            self._broadcast_buffers()
        self._in_step = True

    def _broadcast_weights(self) -> None:
        if self._options.broadcast_weights:
            self._transport.broadcast_all([*self._module.parameters(), *self._module.buffers()], "weights")

    def _broadcast_buffers(self) -> None:
        self._transport.broadcast_all(named_buffers(self._module).values(), "buffers")

    def _drop_unused(self, used: Tensor, among: Iterable[Tensor] | None = None) -> None:
        """Count the users of these parameters, or of all, over the ranks. Drop each gradient with none."""
        parameters = list(self._trainable.values() if among is None else among)
        if self._options.find_unused and parameters:
            users = used.to(parameters[0].device)
            self._transport.start_sum(users, "used").wait()
            drop_unused_gradients(parameters, users)


class BlockGuard:
    """Fails a pass that calls other blocks than the first did. Sharded ranks would hang, or mix weights.

    Make it once the sharding library's hooks are on the blocks, so that its own go in front.
    """

    def __init__(self, module: nn.Module, blocks: tuple[str, ...]) -> None:
        self._blocks = blocks
        self._to_come: Iterator[str] | None = None  # during a forward pass
        for path in set(blocks):
            module.get_submodule(path).register_forward_pre_hook(partial(self._expect, path), prepend=True)

    def begin_forward(self) -> None:
        self._to_come = iter(self._blocks)

    def end_forward(self) -> None:
        self._expect(None)
        self._to_come = None

    def _expect(self, path: str | None, *_: object) -> None:
        if self._to_come is None:
            return
        expected = next(self._to_come, None)
        if path != expected:
            now = f"called {path}" if path else "ended its pass"
            before = f"called {expected}" if expected else "ended"
            raise RunFailure(
                f"the model {now} where it had so far {before}. Ranks that share the parameters must all "
                "call the same blocks: use backend=zero"
            )
