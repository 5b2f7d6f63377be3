"""The order of an ordered sum: a node's ranks in rank order, then the nodes' sums, and last the division."""

import itertools
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor


def nodes_of(ranks_per_node: Sequence[int], ranks: Sequence[int]) -> list[list[int]]:
    """Return the places in `ranks` that each node has, leaving out the nodes that have none."""
    edges = itertools.pairwise([0, *itertools.accumulate(ranks_per_node)])
    nodes = [[place for place, rank in enumerate(ranks) if first <= rank < end] for first, end in edges]
    return [node for node in nodes if node]


def even_slices(length: int, count: int) -> list[range]:
    """Cut that many elements into slices whose lengths differ by at most one."""
    return [range(length * n // count, length * (n + 1) // count) for n in range(count)]


def add_in_order(parts: Sequence[Tensor], nodes: Sequence[Sequence[int]]) -> Tensor:
    """Return the parts' sum. It is made in place in the first part, and overwrites each node's first."""
    sums = [reduce(Tensor.add_, [parts[place] for place in node]) for node in nodes]
    return reduce(Tensor.add_, sums)


def divide(total: Tensor, divisor: int, out: Tensor | None = None) -> None:
    """Divide a sum, in place or into `out`, such that no element's bits depend on where it lies.

    torch divides complex numbers otherwise in vectors than one by one, so their parts are divided as reals.
    """
    out = total if out is None else out
    if divisor == 1:  # which is also the case for whole numbers
        out.copy_(total)
    else:
        torch.div(as_real(total), divisor, out=as_real(out))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
