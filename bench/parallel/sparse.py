"""The mean of sparse gradients, such as those of `nn.Embedding(sparse=True)`.

Such a gradient lists the rows that a rank's samples touched. The ranks touch different rows, so there are no
slices that they could divide among them. Instead each sends its rows to all the others, and all make the same
sum. That takes two rounds: one for the sizes, and one for the indices and the values.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bench.parallel.engine import EngineConfig
from bench.system.collectives import new_group
from bench.system.tensors import as_bytes, row_numbers


class _Rows(NamedTuple):
    """How much of a gradient one rank has. A dense one is a single row that needs no index."""

    axes: int  # that are sparse, which is how many indices a row has
    length: int


class SparseExchange:
    """Averages sparse gradients on a process group of its own. Every rank must make it."""

    def __init__(self, options: EngineConfig) -> None:
        self._options = options
        self._group = new_group(options.transport, timeout=options.timeout)

    @torch.no_grad()
    def mean(self, parameter: Tensor) -> Tensor | None:
        """Return the coalesced mean of the ranks' gradients of this parameter, or None if none has one.

        All ranks must call it, also those whose `grad` is None. If some rank's gradient is dense, so is the
        mean, as autograd has it when it adds the two kinds.
        """
        return sparse_mean(self._gather(parameter), self._options)

    def _gather(self, parameter: Tensor) -> list[Tensor | None]:
        """Return every rank's coalesced gradient."""
        gradient = parameter.grad
        indices = torch.empty(0, dtype=torch.int64, device=parameter.device)
        if gradient is None:
            own, values = _Rows(0, 0), parameter.new_empty(0)
        elif gradient.is_sparse:
            gradient = gradient.coalesce()
            indices, values = gradient.indices(), gradient.values()
            own = _Rows(gradient.sparse_dim(), len(values))
        else:
            own, values = _Rows(0, 1), gradient

        header = torch.tensor(own, device=parameter.device)
        headers = self._swap([header], [[header.nbytes] * self._options.world_size])[0]
        all_rows = [_Rows(*numbers) for numbers in torch.stack(headers).view(torch.int64).tolist()]
        if not any(rows.axes or rows.length for rows in all_rows):
            return [None] * len(all_rows)

        shapes = [(rows.length, *parameter.shape[rows.axes :]) for rows in all_rows]
        index_bytes = [rows.axes * rows.length * indices.itemsize for rows in all_rows]
        value_bytes = [math.prod(shape) * values.itemsize for shape in shapes]
        all_indices, all_values = self._swap([indices, values], [index_bytes, value_bytes])
        gradients: list[Tensor | None] = []
        for rank, rows in enumerate(all_rows):
            their_values = all_values[rank].view(values.dtype).view(shapes[rank])
            if rows.axes:
                their_indices = all_indices[rank].view(torch.int64).view(rows.axes, rows.length)
                gradients.append(_coalesced(their_indices, their_values, parameter.shape))
            else:
                gradients.append(their_values[0] if rows.length else None)
        return gradients

    def _swap(self, tensors: Sequence[Tensor], sizes: Sequence[list[int]]) -> list[tuple[Tensor, ...]]:
        """Send each tensor to all ranks. Return for each the bytes of every rank, which have those sizes.

        An all-gather would pad all to the largest, and gloo's takes a round for each rank.
        """
        device = tensors[0].device
        carrier = device if self._options.transport == "nccl" else torch.device("cpu")
        started = []
        for tensor, incoming in zip(tensors, sizes, strict=True):
            sent = as_bytes(tensor).to(carrier).repeat(len(incoming))
            received = sent.new_empty(sum(incoming))
            outgoing = [tensor.nbytes] * len(incoming)
            work = dist.all_to_all_single(received, sent, incoming, outgoing, self._group, async_op=True)
            started.append((work, received, incoming))
        swapped: list[tuple[Tensor, ...]] = []
        for work, received, incoming in started:
            assert work is not None
            work.wait()
            swapped.append(received.to(device).split(incoming))
        return swapped


def sparse_mean(gradients: Sequence[Tensor | None], options: EngineConfig) -> Tensor | None:
    """Return the mean of the ranks' coalesced gradients, added in the reference's order."""
    total = sparse_sum(gradients, options.ranks_per_node if options.ordered else [options.world_size])
    if total is not None and options.average:
        (total.values() if total.is_sparse else total).div_(options.world_size)
    return total


def sparse_sum(gradients: Sequence[Tensor | None], ranks_per_node: Sequence[int]) -> Tensor | None:
    """Add the ranks' coalesced gradients in rank order within each node, and then the nodes' sums.

    torch's own sum of sparse tensors may list a row several times, and leaves the order in which those are
    added to `coalesce`. Here each row has one place from the start, to which the ranks add in turn.
    """
    present = {rank: gradient for rank, gradient in enumerate(gradients) if gradient is not None}
    if not present:
        return None
    first = next(iter(present.values()))
    is_sparse = all(g.is_sparse and g.sparse_dim() == first.sparse_dim() for g in present.values())
    places: dict[int, Tensor | slice]
    if is_sparse:
        numbers = [row_numbers(gradient) for gradient in present.values()]
        touched, inverse = torch.cat(numbers).unique(return_inverse=True)
        places = dict(zip(present, inverse.split([len(own) for own in numbers]), strict=True))
        terms = {rank: gradient.values() for rank, gradient in present.items()}
        total = first.values().new_zeros(len(touched), *first.shape[first.sparse_dim() :])
    else:
        places = dict.fromkeys(present, slice(None))
        terms = {rank: gradient.to_dense() for rank, gradient in present.items()}
        total = torch.zeros(first.shape, dtype=first.dtype, device=first.device)

    for start, stop in itertools.pairwise([0, *itertools.accumulate(ranks_per_node)]):
        members = [rank for rank in present if start <= rank < stop]
        has_own_sum = start > 0 and len(members) > 1
        node_sum = torch.zeros_like(total) if has_own_sum else total
        for rank in members:
            node_sum[places[rank]] += terms[rank]
        if has_own_sum:
            total += node_sum
    if not is_sparse:
        return total
    indices = torch.unravel_index(touched, first.shape[: first.sparse_dim()])
    return _coalesced(torch.stack(indices), total, first.shape)


def _coalesced(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)
