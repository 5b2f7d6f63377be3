"""BytePS's own DistributedOptimizer and DistributedDataParallel, held to the contract of an engine.

Their exchange is unmodified: a hook on each parameter starts its push-pull during the backward pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import nn

from bench.parallel.byteps.transport import BytePSTransport
from bench.parallel.byteps.worker import library
from bench.parallel.distributed import DistributedEngine
from bench.parallel.engine import EngineConfig, OptimizerFactory
from bench.parallel.gradients import fill_missing_gradients
from bench.system.tensors.buffers import named_buffers


def traffic(ranks_per_node: Sequence[int]) -> float:
    """Return the gradients that are pushed in a step: one by each rank, unless there is only one rank."""
    ranks = sum(ranks_per_node)
    return ranks if ranks > 1 else 0


class OptimizerWrapper(DistributedEngine):
    """The engine of `backend=byteps_optimizer`, whose wrapper broadcasts nothing."""

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        link = BytePSTransport()
        super().__init__(module, options, link)
        self._wrapper = self.optimizer = link.bps.DistributedOptimizer(
            make_optimizer(module), module.named_parameters(), _compression(link, options)
        )
        self._broadcast_weights()
        # For the whole run: the exchange synchronizes, and step() must not do so again.
        self._skipping = ExitStack()
        self._skipping.enter_context(self._wrapper.skip_synchronize())

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        # It pushes when a countdown ends. Ranks differ in their micro-batches, so restart it for each.
        self._wrapper.set_backward_passes_per_step(1 if last else 2)
        return super().accumulating(last=last)

    def _exchange(self) -> None:
        used = fill_missing_gradients(self._trainable.values())  # it crashes on a None
        self._wrapper.synchronize()
        self._drop_unused(used)


class DdpWrapper(DistributedEngine):
    """The engine of `backend=byteps_ddp`, whose wrapper broadcasts the weights that it is shown."""

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        link = BytePSTransport()
        super().__init__(module, options, link)
        self.optimizer = make_optimizer(module)
        link.broadcast_all((p for p in module.parameters() if not p.requires_grad), "frozen")
        self._wrapper = self._wrapped = library("byteps.torch.parallel").DistributedDataParallel(
            _Trainable(module), [link.bps.local_rank()], False, _compression(link, options)
        )

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        with super().accumulating(last=last), nullcontext() if last else self._wrapper.no_sync():
            yield

    def _broadcast_buffers(self) -> None:
        """Send them one by one, as the wrapper would. It would in every pass, and hang a rank with fewer."""
        for name, buffer in named_buffers(self._module).items():
            self._transport.broadcast_all([buffer], name)

    def _exchange(self) -> None:
        used = fill_missing_gradients(self._trainable.values())
        # It waits by itself only when the last backward pass reached every parameter.
        if self._wrapper._handles or not self._in_last_pass:
            self._wrapper.synchronize()
        self._drop_unused(used)


class _Trainable(nn.Module):
    """All that the DDP wrapper is shown. It would send the whole state dict, and BytePS knows few types."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.forward = model.__call__
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.register_parameter(name.replace(".", "/"), parameter)


def _compression(link: BytePSTransport, options: EngineConfig) -> Any:
    return link.bps.Compression.fp16 if options.half_precision else link.bps.Compression.none
