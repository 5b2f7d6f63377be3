"""Keeps the ranks' buffers equal to rank 0's, without ever making an evaluation wait for another rank."""

import torch
from torch import Tensor, nn

from bench.parallel.engine import EngineConfig
from bench.parallel.transport import Pending, Transport
from bench.system.tensors.buffers import named_buffers


class SharedBuffers:
    """Each step begins with rank 0's buffers, as under DDP.

    DDP also broadcasts them before an evaluation, which hangs if only one rank evaluates. Here the statistics
    of the norm layers are sent with each exchange instead, and an evaluation on any rank takes them up.
    """

    def __init__(self, module: nn.Module, transport: Transport, options: EngineConfig) -> None:
        self._module = module
        self._transport = transport
        self._options = options
        self._is_in_step = False
        self._layers = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
        # This rank's statistics after the last step, and rank 0's as they arrive.
        self._offer: tuple[Tensor, Tensor, Pending] | None = None

    def begin_step(self) -> None:
        """Broadcast the buffers, unless that has been done since the last exchange."""
        if self._is_in_step:
            return
        self._is_in_step = True
        self.withdraw()
        if self._options.broadcast_buffers:
            self._transport.broadcast_all(named_buffers(self._module).values(), "buffers")

    def end_step(self) -> None:
        self._is_in_step = False
        statistics = self._statistics()
        # Our own loop evaluates only rank 0's model.
        if statistics and self._options.broadcast_buffers and not self._options.is_supervised:
            own = _joined(statistics)
            first = own.clone() if self._options.ranks[0] == 0 else torch.zeros_like(own)
            self._offer = own, first, self._transport.start_sum(first, f"statistics.{len(first)}")

    def before_evaluation(self) -> None:
        """Take rank 0's statistics, unless the loop has changed this rank's since, as by loading others."""
        if not self._offer:
            return
        own, first, _ = self._offer
        self.withdraw()
        statistics = self._statistics()
        if statistics and torch.equal(_joined(statistics), own):
            for statistic, values in zip(
                statistics, first.split([s.numel() for s in statistics]), strict=True
            ):
                statistic.data.copy_(values.view_as(statistic))

    def withdraw(self) -> None:
        """Forget the offer of rank 0's statistics, once it has arrived."""
        if self._offer:
            self._offer[2].wait()
            self._offer = None

    def _statistics(self) -> list[Tensor]:
        buffers = (buffer for layer in self._layers for buffer in layer.buffers(recurse=False))
        return [buffer for buffer in buffers if buffer.is_floating_point()]


def _joined(statistics: list[Tensor]) -> Tensor:
    joined = torch.cat([statistic.detach().reshape(-1) for statistic in statistics])
    return joined.to(torch.promote_types(joined.dtype, torch.float32))
