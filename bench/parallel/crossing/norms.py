"""The norm of each gradient, before any rank has all of it.

After an ordered sum's first leg, each rank has the mean of its own slices. It adds up their squares for each
parameter, and one tiny exchange gives every rank the totals. Clipping then knows its factor, while the second
leg can still overlap the next forward pass.

The squares are added in float64, so a norm may differ from torch's by rounding. The ranks must not differ
among themselves, though one of them may have waited for its gradients, to log them. So a rank that has a
whole gradient adds the very same pieces in the very same order.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bench.parallel.bucketed import Bucket, in_memory_order
from bench.parallel.transport import Pending, SlicedTransport, Transport


class SlicedNorms:
    """The norms of the gradients that travel over `transport`."""

    def __init__(self, transport: SlicedTransport, express: Transport) -> None:
        self._transport = transport
        self._express = express
        # By parameter and then by owner: the parameter's elements that this owner sums.
        self._pieces: dict[Tensor, list[list[range]]] = {}
        self._places: dict[Tensor, int] = {}
        self._shared: tuple[Tensor, Pending] | None = None

    @property
    def are_shared(self) -> bool:
        """Whether the ranks have exchanged their squares in this step."""
        return self._shared is not None

    def add(self, buckets: Sequence[Bucket]) -> None:
        """Note where the slices of any new buckets cut their parameters."""
        for bucket in buckets:
            if bucket.parameters[0] not in self._places:
                by_owner = list(zip(*map(self._slices_of, bucket.chunks), strict=True))
                for parameter, span in bucket.spans.items():
                    self._places[parameter] = len(self._places)
                    self._pieces[parameter] = [list(_within(span, slices)) for slices in by_owner]

    def share(self, buckets: Sequence[Bucket]) -> None:
        """Wait for this rank's slices, and start to exchange their squares. All ranks call it together."""
        # Each owner has a column, so the exchange adds only zeros, in whatever order.
        owners = len(self._transport.slices(0))
        squares = buckets[0].flat.new_zeros(len(self._places), owners, dtype=torch.float64)
        owner = self._transport.owner
        if owner is not None:
            for bucket in buckets:
                bucket.wait_for_slices()
                for parameter, span in bucket.spans.items():
                    gradient, own = bucket.flat[span.start : span.stop], self._pieces[parameter][owner]
                    if own:
                        squares[self._places[parameter], owner] = _squares(gradient, own)
        self._shared = squares, self._express.start_sum(squares.view(-1), f"norms.{len(squares)}")

    def forget(self) -> None:
        """Drop the last step's totals, once all ranks have this one's share of them."""
        if self._shared:
            self._shared[1].wait()
        self._shared = None

    def as_sent(self, parameter: Tensor) -> Tensor:
        """Return the norm of the mean gradient, from the squares that the ranks have shared."""
        assert self._shared
        squares, pending = self._shared
        pending.wait()
        return _norm(squares[self._places[parameter]].clone(), parameter)

    def as_it_is(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Return the norm of a whole gradient."""
        flat = in_memory_order(gradient, parameter)
        return _norm(torch.stack([_squares(flat, own) for own in self._pieces[parameter]]), parameter)

    def _slices_of(self, chunk: range) -> list[range]:
        return [chunk[part.start : part.stop] for part in self._transport.slices(len(chunk))]


def _norm(squares_by_owner: Tensor, parameter: Tensor) -> Tensor:
    return squares_by_owner.sum().sqrt().to(parameter.dtype.to_real())


def _within(span: range, slices: Iterable[range]) -> Iterable[range]:
    """Return those parts of the slices that lie in the span, counted from its start."""
    for part in slices:
        start, stop = max(span.start, part.start), min(span.stop, part.stop)
        if start < stop:
            yield range(start - span.start, stop - span.start)


def _squares(flat: Tensor, pieces: Iterable[range]) -> Tensor:
    total = flat.new_zeros((), dtype=torch.float64)
    for piece in pieces:
        values = flat[piece.start : piece.stop]
        values = torch.view_as_real(values) if values.is_complex() else values
        total += values.to(torch.float64, copy=True).square_().sum()
    return total
