"""A shard is a run of a tensor's elements in row-major order, and its span says which."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from bench.system.collectives import all_reduce
from bench.system.tensors import as_bytes


def narrowed(tensor: Tensor, held: range, wanted: range) -> Tensor:
    """`tensor` has the elements `held`. A view, where it is contiguous."""
    if held == wanted:
        return tensor
    return tensor.reshape(-1)[wanted.start - held.start :][: len(wanted)]


def gathered(shard: Tensor, span: range, shape: Sequence[int], ranks: int) -> Tensor:
    """Collective. The whole tensor, on the host, from the first `ranks` ranks, which hold it between them."""
    whole = torch.zeros(list(shape), dtype=shard.dtype)
    if span and dist.get_rank() < ranks:
        whole.view(-1)[span.start : span.stop] = shard.detach().reshape(-1)
    all_reduce(as_bytes(whole))  # it only ever adds zeros, and so keeps every bit
    return whole
