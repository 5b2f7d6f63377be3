"""BytePS's own DistributedOptimizer and DistributedDataParallel, held to the contract."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.byteps.session import BytePSTransport, library, session
from bench.parallel.engine import EngineConfig
from bench.parallel.manual import ManualReplica
from bench.parallel.replica import Replica
from bench.parallel.tensors import broadcast, fill_missing_gradients
from bench.system.tensors.buffers import named_buffers


def traffic(ranks_per_node: Sequence[int]) -> float:
    """Both wrappers exchange nothing when there is one rank."""
    ranks = sum(ranks_per_node)
    return ranks if ranks > 1 else 0


def _compression(transport: BytePSTransport, options: EngineConfig) -> Any:
    return transport.bps.Compression.fp16 if options.half_precision else transport.bps.Compression.none


class OptimizerReplica(ManualReplica):
    """The wrapper never broadcasts anything, so the base class does. Optimizer state starts empty."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, options: EngineConfig, link: BytePSTransport
    ) -> None:
        self.wrapper = link.bps.DistributedOptimizer(
            optimizer, model.named_parameters(), _compression(link, options)
        )
        super().__init__(model, self.wrapper, options, link)

    def _before_micro_batch(self, last: bool) -> None:
        # It pushes when a countdown ends. Ranks differ in their micro-batches, so restart it for each.
        self.wrapper.set_backward_passes_per_step(1 if last else 2)

    def _exchange(self) -> None:
        used = fill_missing_gradients(self._parameters)  # it crashes on a None
        self.wrapper.synchronize()
        self._drop_unused(used)


class _Trainable(nn.Module):
    """All that the wrapper is shown. It would send the whole state dict, and BytePS knows few types."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.forward = model.__call__
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.register_parameter(name.replace(".", "/"), parameter)


class DdpReplica(ManualReplica):
    def __init__(
        self, model: nn.Module, optimizer: Optimizer, options: EngineConfig, link: BytePSTransport
    ) -> None:
        # This wrapper broadcasts the weights that it is shown.
        super().__init__(model, optimizer, replace(options, broadcast_weights=False), link)
        broadcast(
            (p for p in model.parameters() if not p.requires_grad),
            lambda flat: link.broadcast(flat, "frozen"),
        )
        self.wrapper = library("byteps.torch.parallel").DistributedDataParallel(
            _Trainable(model), [link.bps.local_rank()], False, _compression(link, options)
        )
        self.model = self.wrapper
        self._ran_last = False

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        with super().accumulating(last=last), nullcontext() if last else self.wrapper.no_sync():
            yield
        self._ran_last = last

    def _broadcast_buffers(self) -> None:
        """One by one, as the wrapper would. It would do so in every pass, and hang on ranks with fewer."""
        for name, buffer in named_buffers(self._module).items():
            broadcast([buffer], partial(self._send_buffer, name))

    def _send_buffer(self, name: str, flat: Tensor) -> None:
        self._transport.broadcast(flat, f"{name}.{len(flat)}")

    def _exchange(self) -> None:
        used = fill_missing_gradients(self._parameters)
        # It waits by itself only when the last backward pass reached every parameter.
        if self.wrapper._handles or not self._ran_last:
            self.wrapper.synchronize()
        self._ran_last = False
        self._drop_unused(used)


@contextmanager
def attach_optimizer(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    with session() as transport:
        replica = OptimizerReplica(model, optimizer, options, transport)
        with replica.wrapper.skip_synchronize():  # finish_gradients() has, and step() must not again
            yield replica


@contextmanager
def attach_ddp(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    with session() as transport:
        yield DdpReplica(model, optimizer, options, transport)
