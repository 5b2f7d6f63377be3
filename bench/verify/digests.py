"""Hashes and checksums of many tensors, cheap enough to take on every step.

Starting one never waits for a GPU. There the tensors are laid end to end in rows, and a few kernels reduce
each row to one number. Only those numbers ever reach the host, and only when the result is asked for.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._utils import _flatten_dense_tensors
from torch.nn import functional as F

from bench.system.tensors import as_bytes, is_dense
from bench.system.tensors.fingerprints import fingerprint

# A row for each tensor: its checksum, and its squared norm.
Sums = Callable[[], NDArray[np.float64]]
# By the tensor's name. Only calling it waits for a GPU.
PendingHashes = Callable[[], dict[str, int]]

# A prime, so that the signs do not repeat in step with a tensor's rows.
_SIGNS = 32_749
_ROW = 4096
# It bounds the memory that the kernels need.
_ROWS_AT_ONCE = 4096


def start_hashes(tensors: Sequence[Tensor | None]) -> Callable[[], list[int | None]]:
    """Two tensors on one kind of device have equal hashes only if every bit is equal."""
    hashes = [fingerprint(tensor) if tensor is not None and tensor.is_cpu else None for tensor in tensors]
    elsewhere = {n: t for n, t in enumerate(tensors) if t is not None and not t.is_cpu}
    plain = {n: t if t.dtype.itemsize >= 4 and is_dense(t) else as_bytes(t) for n, t in elsewhere.items()}
    # Each word of 32 bits times a random key of 64: a change survives the sum but for a chance of 2**-32.
    started = [(block, _hashed_rows(matrix)) for block, matrix in _in_rows(plain, {})]
    totals = {place: tensor.numel() for place, tensor in plain.items()}

    def result() -> list[int | None]:
        sums = dict(totals)
        for block, rows in started:
            for place, part in block.by_tensor(rows.cpu().numpy().view(np.uint64) * block.row_keys):
                sums[place] = (sums[place] + part) % 2**64
        return [sums.get(place, known) for place, known in enumerate(hashes)]

    return result


def start_named_hashes(tensors: Mapping[str, Tensor | None]) -> PendingHashes:
    """Of those that are not None."""
    names, hashes = list(tensors), start_hashes(list(tensors.values()))
    return lambda: {name: found for name, found in zip(names, hashes(), strict=True) if found is not None}


def joined(parts: Sequence[PendingHashes]) -> PendingHashes:
    return lambda: {name: found for part in parts for name, found in part().items()}


def start_sums(tensors: Sequence[Tensor], starts: Sequence[int] = (), with_norms: bool = True) -> Sums:
    """A checksum is the sum of the elements under fixed random signs, and so commutes with the exchange.

    A plain sum would miss any multiple of a classifier's gradient, whose elements add up to zero.
    Shards come with their `starts` in the whole tensor, and their checksums add up to its.
    Without `with_norms`, a CPU spares itself that pass.
    """
    starts = starts or [0] * len(tensors)
    flats = {place: tensor.reshape(-1) for place, tensor in enumerate(tensors) if tensor.is_cpu}
    known = [
        (n, _checksum(flat, starts[n]).item(), flat.dot(flat).item() if with_norms else 0)
        for n, flat in flats.items()
    ]
    elsewhere = {
        place: F.pad(tensor.reshape(-1), (start % _ROW, 0)) if start % _ROW else tensor
        for place, (tensor, start) in enumerate(zip(tensors, starts, strict=True))
        if place not in flats
    }
    in_rows = _in_rows(elsewhere, {place: starts[place] // _ROW for place in elsewhere})
    started, count = [(block, _summed_rows(matrix)) for block, matrix in in_rows], len(tensors)

    def result() -> NDArray[np.float64]:
        sums = np.zeros((count, 2))
        for place, checksum, squares in known:
            sums[place] = checksum, squares
        for block, rows in started:
            checksums, norms = rows.cpu().double().numpy()
            with np.errstate(all="ignore"):  # what is not finite is judged later
                by_row = np.stack(
                    [np.where(block.row_keys & np.uint64(2), checksums, -checksums), norms**2], 1
                )
                sums[block.places] += np.add.reduceat(by_row, block.starts)
        return sums

    return result


def _checksum(flat: Tensor, start: int = 0) -> Tensor:
    if skipped := start % _SIGNS:
        signs = _signs(_SIGNS, flat.dtype, flat.device)[skipped:][: len(flat)]
        return flat[: len(signs)].dot(signs) + _checksum(flat[len(signs) :])
    rows, rest = divmod(flat.numel(), _SIGNS)
    if not rows:
        return flat.dot(_signs(rest, flat.dtype, flat.device))
    whole = flat[: rows * _SIGNS].view(rows, _SIGNS).mv(_signs(_SIGNS, flat.dtype, flat.device))
    return whole.sum() + _checksum(flat[rows * _SIGNS :])


def _hashed_rows(matrix: Tensor) -> Tensor:
    words = matrix.view(torch.int32)
    return (words * _column_keys(words.shape[1], words.device)).sum(1)


def _summed_rows(matrix: Tensor) -> Tensor:
    checksums = (matrix * _signs(_ROW, matrix.dtype, matrix.device)).sum(1)  # a product may round to TF32
    return torch.stack([checksums, torch.linalg.vector_norm(matrix, dim=1)])


@dataclass(frozen=True)
class _Block:
    """Pieces of tensors, each padded with zeros to whole rows."""

    places: list[int]  # of each piece's tensor
    pieces: list[slice | None]  # None for the whole
    padding: list[int]
    starts: list[int]  # each piece's first row
    row_keys: NDArray[np.uint64]  # by a row's place in its tensor, so that rows cannot change places

    def by_tensor(self, by_row: NDArray[Any]) -> Iterator[tuple[int, int]]:
        return zip(self.places, np.add.reduceat(by_row, self.starts).tolist(), strict=True)


def _in_rows(tensors: dict[int, Tensor], first_rows: dict[int, int]) -> Iterator[tuple[_Block, Tensor]]:
    kinds = defaultdict(list)
    for place, tensor in tensors.items():
        kinds[tensor.dtype, tensor.device].append((place, tensor.numel(), first_rows.get(place, 0)))
    for (dtype, device), sizes in kinds.items():
        for block in _blocks(tuple(sizes)):
            parts = []
            for place, piece, padding in zip(block.places, block.pieces, block.padding, strict=True):
                parts.append(tensors[place] if piece is None else tensors[place].detach().reshape(-1)[piece])
                if padding:
                    parts.append(_zeros(padding, dtype, device))
            with torch.no_grad():
                flat = _flatten_dense_tensors(parts)
            yield block, flat.detach().view(-1, _ROW)


@lru_cache(maxsize=64)
def _blocks(sizes: tuple[tuple[int, int, int], ...]) -> list[_Block]:
    """For each tensor's place, size and first row."""
    groups: list[list[tuple[int, int, range]]] = []
    room = 0
    for place, size, _ in sizes:
        rows = range(-(-size // _ROW))
        for piece in (rows[first : first + _ROWS_AT_ONCE] for first in rows[::_ROWS_AT_ONCE]):
            if len(piece) > room:
                groups.append([])
                room = _ROWS_AT_ONCE
            groups[-1].append((place, size, piece))
            room -= len(piece)
    return [_block_of(group, {place: row for place, _, row in sizes}) for group in groups]


def _block_of(group: list[tuple[int, int, range]], first_rows: dict[int, int]) -> _Block:
    return _Block(
        places=[place for place, _, _ in group],
        pieces=[
            None if len(rows) * _ROW >= size else slice(rows.start * _ROW, rows.stop * _ROW)
            for _, size, rows in group
        ],
        padding=[max(0, rows.stop * _ROW - size) for _, size, rows in group],
        starts=np.cumsum([0, *(len(rows) for _, _, rows in group[:-1])]).tolist(),
        row_keys=np.concatenate(
            [_keys(first_rows[n] + rows.stop, seed=1)[-len(rows) :] for n, _, rows in group]
        ),
    )


def _keys(count: int, seed: int) -> NDArray[np.uint64]:
    """Odd, so that a product loses no bit. A longer run begins with the shorter."""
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
