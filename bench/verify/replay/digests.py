"""Hashes and checksums of many tensors, cheap enough to take on every step.

Starting one never waits for a GPU. There the tensors are laid end to end in rows, and a few kernels reduce
each row to one number. Only those numbers ever reach the host, and only when the result is asked for.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bench.probe.private.tensors import flattened
from bench.system.tensors import as_bytes, fingerprint, is_dense, row_numbers
from bench.verify.elementwise import packed
from bench.verify.sketch import Vector

Name = TypeVar("Name")
PendingHashes = Callable[[], dict[str, int]]  # calling it waits for the GPU

# A prime, so that the signs do not repeat in step with a tensor's rows.
_SIGNS = 32_749
_ROW = 4096
_ROWS_AT_ONCE = 4096  # it bounds the memory that the kernels need


def start_hashes(tensors: Mapping[Name, Tensor | None]) -> Callable[[], dict[Name, int]]:
    """Start a hash of each tensor that is not None. On one kind of device it changes with any bit."""
    hashes, elsewhere = {}, {}
    for name, tensor in tensors.items():
        if tensor is not None and tensor.is_cpu:
            hashes[name] = fingerprint(tensor)
        elif tensor is not None:
            elsewhere[name] = tensor if tensor.dtype.itemsize >= 4 and is_dense(tensor) else as_bytes(tensor)
            hashes[name] = elsewhere[name].numel()
    # Each word of 32 bits times a random key of 64: a change survives the sum but for a chance of 2**-32.
    started = [(layout, _hashed_rows(matrix)) for layout, matrix in _in_rows(elsewhere, {})]

    def result() -> dict[Name, int]:
        sums = dict(hashes)
        for layout, rows in started:
            by_piece = np.add.reduceat(rows.cpu().numpy().view(np.uint64) * layout.row_keys, layout.starts)
            for piece, part in zip(layout.pieces, by_piece.tolist(), strict=True):
                sums[piece.name] = (sums[piece.name] + part) % 2**64
        return sums

    return result


def joined(parts: Sequence[PendingHashes]) -> PendingHashes:
    return lambda: {name: found for part in parts for name, found in part().items()}


def start_sums(
    tensors: Sequence[Tensor], starts: Sequence[int] = (), with_norms: bool = True
) -> Callable[[], Vector]:
    """Start a row for each tensor, of its checksum and squared norm. A CPU may be spared the norms.

    A checksum is the sum of the elements under fixed random signs, and so commutes with the exchange. A plain
    sum would miss any multiple of a classifier's gradient, whose elements add up to zero. Shards come with
    their `starts` in the whole tensor, and their checksums add up to its.
    """
    known = np.zeros((len(tensors), 2))
    elsewhere, first_rows = {}, {}
    for place, (tensor, start) in enumerate(zip(tensors, starts or [0] * len(tensors), strict=True)):
        if tensor.is_sparse:
            known[place] = _sparse_sums(tensor)
        elif tensor.is_cpu:
            flat = tensor.reshape(-1)
            known[place] = _checksum(flat, start).item(), flat.dot(flat).item() if with_norms else 0
        else:
            first_rows[place], column = divmod(start, _ROW)
            elsewhere[place] = F.pad(tensor.reshape(-1), (column, 0)) if column else tensor
    started = [(layout, _summed_rows(matrix)) for layout, matrix in _in_rows(elsewhere, first_rows)]

    def result() -> Vector:
        sums = known.copy()
        for layout, rows in started:
            checksums, norms = rows.cpu().double().numpy()
            with np.errstate(all="ignore"):  # what is not finite is judged later
                signed = np.where(layout.row_keys & np.uint64(2), checksums, -checksums)
                by_piece = np.add.reduceat(np.stack([signed, norms**2], 1), layout.starts)
                sums[[piece.name for piece in layout.pieces]] += by_piece
        return sums

    return result


def _checksum(flat: Tensor, start: int = 0) -> Tensor:
    """Return the checksum on a CPU, where one run of signs repeats along the whole tensor."""
    skipped = start % _SIGNS
    if skipped:
        signs = _signs(_SIGNS, flat.dtype, flat.device)[skipped:][: len(flat)]
        return flat[: len(signs)].dot(signs) + _checksum(flat[len(signs) :])
    rows, rest = divmod(flat.numel(), _SIGNS)
    if not rows:
        return flat.dot(_signs(rest, flat.dtype, flat.device))
    whole = flat[: rows * _SIGNS].view(rows, _SIGNS).mv(_signs(_SIGNS, flat.dtype, flat.device))
    return whole.sum() + _checksum(flat[rows * _SIGNS :])


def _sparse_sums(tensor: Tensor) -> tuple[float, float]:
    """Return the checksum and squared norm that it would have if it were dense. This does wait for a GPU."""
    on_host = tensor.detach().coalesce().cpu()
    values = on_host.values().reshape(-1)
    width = math.prod(tensor.shape[tensor.sparse_dim() :])
    places = (row_numbers(on_host)[:, None] * width + torch.arange(width)).view(-1)
    if tensor.is_cpu:
        signs = _signs(_SIGNS, values.dtype, values.device)[places % _SIGNS]
    else:
        row_keys = _keys(math.ceil(tensor.numel() / _ROW), seed=1)
        of_rows = torch.from_numpy(np.where(row_keys & np.uint64(2), 1, -1))
        signs = _signs(_ROW, values.dtype, values.device)[places % _ROW] * of_rows[places // _ROW]
    return values.dot(signs).item(), values.dot(values).item()


def _hashed_rows(matrix: Tensor) -> Tensor:
    words = matrix.view(torch.int32)
    return (words * _column_keys(words.shape[1], words.device)).sum(1)


def _summed_rows(matrix: Tensor) -> Tensor:
    checksums = (matrix * _signs(_ROW, matrix.dtype, matrix.device)).sum(1)  # a product may round to TF32
    return torch.stack([checksums, torch.linalg.vector_norm(matrix, dim=1)])


class _Piece(NamedTuple):
    """Some rows of one tensor."""

    name: Any
    rows: range
    elements: slice | None  # None for the whole tensor
    padding: int  # the zeros that fill its last row


class _Matrix(NamedTuple):
    """The layout of a matrix that is made of pieces."""

    pieces: list[_Piece]
    starts: list[int]  # each piece's first row in the matrix
    row_keys: NDArray[np.uint64]  # by a row's place in its tensor, so that rows cannot change places


def _in_rows(tensors: dict[Name, Tensor], first_rows: dict[Name, int]) -> Iterator[tuple[_Matrix, Tensor]]:
    """Copy the tensors into matrices, one at a time. A shard's entry in `first_rows` is where it begins."""
    kinds = defaultdict(list)
    for name, tensor in tensors.items():
        kinds[tensor.dtype, tensor.device].append((name, tensor.numel(), first_rows.get(name, 0)))
    for (dtype, device), sizes in kinds.items():
        for layout in _layouts(tuple(sizes)):
            parts = []
            for name, _, elements, padding in layout.pieces:
                tensor = tensors[name]
                parts.append(tensor if elements is None else tensor.detach().reshape(-1)[elements])
                if padding:
                    parts.append(_zeros(padding, dtype, device))
            with torch.no_grad():
                flat = flattened(parts)
            yield layout, flat.detach().view(-1, _ROW)


@lru_cache(maxsize=1024)  # late updates come bucket by bucket, and each bucket has layouts of its own
def _layouts(sizes: tuple[tuple[Any, int, int], ...]) -> list[_Matrix]:
    """Lay out the matrices, given each tensor's name, size and first row."""
    pieces = []
    for name, size, first_row in sizes:
        count = math.ceil(size / _ROW)
        for start in range(0, count, _ROWS_AT_ONCE):
            stop = min(count, start + _ROWS_AT_ONCE)
            elements = None if stop - start == count else slice(start * _ROW, stop * _ROW)
            rows = range(first_row + start, first_row + stop)
            pieces.append(_Piece(name, rows, elements, max(0, stop * _ROW - size)))
    layouts = []
    for group in packed(pieces, lambda piece: len(piece.rows), _ROWS_AT_ONCE):
        starts = [0, *itertools.accumulate(len(piece.rows) for piece in group[:-1])]
        keys = np.concatenate([_keys(piece.rows.stop, seed=1)[piece.rows.start :] for piece in group])
        layouts.append(_Matrix(group, starts, keys))
    return layouts


def _keys(count: int, seed: int) -> NDArray[np.uint64]:
    """Return odd random keys, so that a product loses no bit. A longer run begins with the shorter."""
    return np.random.PCG64(seed).random_raw(count) | np.uint64(1)


@cache
def _column_keys(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(_keys(count, seed=0).view(np.int64)).to(device)


@cache
def _signs(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randint(2, [count], generator=torch.Generator().manual_seed(0)).to(device, dtype) * 2 - 1


@lru_cache(maxsize=1024)
def _zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(count, dtype=dtype, device=device)
