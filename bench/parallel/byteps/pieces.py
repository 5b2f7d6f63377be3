"""How `backend=byteps` cuts a tensor into pieces, and which server sums each.

The pieces leave in rounds, and a round has at most one piece for each server. All workers must cut alike,
so the cuts depend on nothing but the sizes of the tensors so far. They never change a sum.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

# A piece takes the link this long. A server answers only a whole piece, so larger ones add to the wait.
_PIECE_SECONDS = 0.004
_PIECE_AT_UNKNOWN_RATE, _LARGEST_PIECE = 2**18, 2**20
# The headers and the acknowledgement of a message take about 250 bytes.
_SMALLEST_PIECE = 2048


class ServerPiece(NamedTuple):
    """Some neighbouring elements of a tensor, and the server that sums them."""

    server: int
    elements: range


def piece_bytes(has_network: bool, link_bytes_per_second: float | None) -> int:
    """Return the size of the pieces into which a large tensor is cut."""
    if link_bytes_per_second:
        return min(max(int(_PIECE_SECONDS * link_bytes_per_second), 2 * _SMALLEST_PIECE), _LARGEST_PIECE)
    return _PIECE_AT_UNKNOWN_RATE if has_network else _LARGEST_PIECE


class Dealer:
    """Deals out one tensor after another, so that each server gets its share of all the bytes."""

    def __init__(self, shares: Sequence[float], piece_bytes: int) -> None:
        self._shares = {server: share for server, share in enumerate(shares) if share}
        self._dealt = dict.fromkeys(self._shares, 0)  # bytes
        self.round_bytes = piece_bytes * len(self._shares)

    def deal(self, length: int, element_bytes: int) -> list[list[ServerPiece]]:
        """Return the rounds in which a tensor of so many elements travels."""
        rounds = math.ceil(length * element_bytes / self.round_bytes)
        if not rounds:
            return []
        edges = [length * n // rounds for n in range(rounds + 1)]
        return [self._round(range(*ends), element_bytes) for ends in itertools.pairwise(edges)]

    def _round(self, elements: range, element_bytes: int) -> list[ServerPiece]:
        """Split the elements by the servers' shares. If they are few, only those most behind get any."""
        count = max(1, len(elements) * element_bytes // _SMALLEST_PIECE)
        servers = sorted(self._shares, key=lambda server: self._dealt[server] / self._shares[server])[:count]
        so_far = list(itertools.accumulate(self._shares[server] for server in servers))
        edges = [0, *(round(len(elements) * share / so_far[-1]) for share in so_far)]
        pieces = []
        for server, (begin, end) in zip(servers, itertools.pairwise(edges), strict=True):
            if end > begin:
                pieces.append(ServerPiece(server, elements[begin:end]))
                self._dealt[server] += (end - begin) * element_bytes
        return pieces
