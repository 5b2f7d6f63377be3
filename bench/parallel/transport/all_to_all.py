"""Sums in rank order over NCCL and MPI: an all-to-all, the additions, and an all-gather.

These are the two legs of ordered.py, made of the library's own collectives, which know the fastest way
between any two ranks. They need no thread. On a GPU all of it is queued in a stream beside the compute, and
the host waits for nothing. Over MPI a leg is done by the time it has started, since torch lets only one
thread at a time into MPI, and two that each wait there for other ranks could block each other for ever.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bench.parallel.engine import EngineConfig
from bench.parallel.transport.arithmetic import add_in_order, as_real, divide, nodes_of
from bench.parallel.transport.interface import InTurn, Pending, Reducing, SlicedTransport
from bench.system.collectives import new_group


class AllToAllTransport(SlicedTransport):
    """Each of these ranks owns a slice. Every rank must make it, and only those may use it."""

    def __init__(self, options: EngineConfig, ranks: Sequence[int]) -> None:
        self._group = new_group(options.transport, ranks, options.timeout)
        self._nodes = nodes_of(options.ranks_per_node, ranks)
        self._owners = len(ranks)
        self.owner = ranks.index(options.ranks[0]) if options.ranks[0] in ranks else None
        self._stream: torch.cuda.Stream | None = None

    def slices(self, length: int) -> list[range]:
        """Return equal slices, as an all-gather needs them, but for the last ones, which have the rest."""
        width = -(-length // self._owners)
        return [range(length)[width * owner : width * (owner + 1)] for owner in range(self._owners)]

    def start_reducing(self, tensor: Tensor, divisor: int = 1, after: Pending | None = None) -> Reducing:
        flat = tensor.detach().view(-1)
        if after:
            after.wait()
        first = self._start(partial(self._reduce, flat, divisor), flat)
        return Reducing(first, partial(self._start, partial(self._share, flat), flat))

    def broadcast(self, tensor: Tensor, name: str) -> None:
        self._group.broadcast(as_real(tensor), 0).wait()

    def _start(self, leg: Callable[[], None], flat: Tensor) -> Pending:
        if not len(flat):
            return InTurn([])
        if flat.is_cpu:
            leg()
            return InTurn([])
        device = flat.device
        self._stream = self._stream or torch.cuda.Stream(device, priority=-1)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        flat.record_stream(self._stream)  # or its memory could be used anew before the leg has run
        with torch.cuda.stream(self._stream):
            leg()
        done = self._stream.record_event()
        return InTurn([lambda: torch.cuda.current_stream(device).wait_event(done)])

    def _reduce(self, flat: Tensor, divisor: int) -> None:
        own = self._own(flat)
        terms = flat.new_empty(self._owners * len(own))
        sent = list(map(len, self.slices(len(flat))))
        self._group.alltoall_base(as_real(terms), as_real(flat), [len(own)] * self._owners, sent).wait()
        divide(add_in_order(terms.tensor_split(self._owners), self._nodes), divisor, own)

    def _share(self, flat: Tensor) -> None:
        own, width = self._own(flat), len(self.slices(len(flat))[0])
        padded = flat.new_zeros(width)
        padded[: len(own)] = own
        whole = flat if width * self._owners == len(flat) else flat.new_empty(width * self._owners)
        self._group.allgather([list(as_real(whole).split(width))], [as_real(padded)]).wait()
        if whole is not flat:
            flat.copy_(whole[: len(flat)])

    def _own(self, flat: Tensor) -> Tensor:
        assert self.owner is not None
        span = self.slices(len(flat))[self.owner]
        return flat[span.start : span.stop]
