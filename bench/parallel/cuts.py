"""How `bucketed` and `byteps` cut a gradient into buckets, and those into chunks. `predict` cuts alike.

For a ring it must never depend on the clock, nor change between releases, since the cuts decide in which
order a ring adds. Ordered sums have the same bits however they are cut.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_DEFAULT_BUCKET = 4 * 2**20
# On a network, overlap needs this many buckets. But each must be worth its message: it takes the link that
# long, or where the rate is unknown has that size.
_BUCKETS, _LEAST_SECONDS, _LEAST_BYTES = 16, 0.004, 2**20
# Nothing hides the wait for the model's first layers, so their buckets are smaller.
_FIRST_BUCKETS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
# A chunk takes the link this long, and also many times as long as its ring waits for the links' delay.
_CHUNK_SECONDS, _OVER_DELAYS = 0.02, 4
# An ordered sum sends each node its own messages, and each of those costs about 400 bytes in headers,
# notices and acknowledgements. So its buckets and chunks have room for at least this much for each node.
_FOR_EACH_NODE = 5000
# It sums this much at a time, which bounds its memory, unless a link's delay holds more.
_PIECE = 2 * 2**20
# Its window covers the moments in which a rank is not scheduled, and some delays of a link.
_WINDOW_SECONDS, _DELAYS_IN_WINDOW = 0.02, 10


@dataclass(frozen=True)
class Cuts:
    """The sizes of buckets and chunks that suit one network."""

    bucket_mb: float | None
    has_network: bool
    nodes: int
    link_bytes_per_second: float | None  # where it is known
    link_delay: float  # between a host and the switch
    ordered: bool = False

    def into_buckets(self, parameters: Sequence[Any]) -> list[list[Any]]:
        """Group neighbours by their `nbytes` and `dtype`. The last come first, as in a backward pass."""
        sizes = self._bucket_sizes(_bytes_of(parameters))
        groups: list[list[Any]] = []
        room = 0.0
        for parameter in parameters:
            if not groups or parameter.nbytes > room or parameter.dtype != groups[-1][0].dtype:
                groups.append([])
                room = next(sizes)
            groups[-1].append(parameter)
            room -= parameter.nbytes
        if self.ordered and self.has_network:
            groups = self._without_crumbs(groups)
        return groups[::-1]

    def chunks_in(self, bucket_bytes: int) -> int:
        """Return a bucket's number of chunks. On a network, an urgent bucket can go between two of them."""
        if not self.has_network:
            return 1
        return max(1, math.ceil(bucket_bytes / self.chunk_bytes))

    @property
    def chunk_bytes(self) -> float:
        """The most that a chunk holds on a network."""
        size = self._carried(_CHUNK_SECONDS) or _DEFAULT_BUCKET
        return max(size, self.nodes * _FOR_EACH_NODE) if self.ordered else size

    @property
    def piece_bytes(self) -> float:
        """The most of a tensor that an ordered sum takes on at once."""
        if not self.has_network:
            return _DEFAULT_BUCKET
        in_transit = 2 * self.link_delay * (self.link_bytes_per_second or 0)
        return min(self.chunk_bytes, max(_PIECE, in_transit))

    @property
    def window_bytes(self) -> float:
        """How much an ordered sum may have in its first leg. With less the link idles between two pieces."""
        if not self.link_bytes_per_second:
            return 3 * self.piece_bytes
        seconds = _WINDOW_SECONDS + _DELAYS_IN_WINDOW * self.link_delay
        return max(self.piece_bytes, self.link_bytes_per_second * seconds)

    def _without_crumbs(self, groups: list[list[Any]]) -> list[list[Any]]:
        """Add each group that is not worth its messages to the one before, unless that is costly to copy."""
        least = min(self.nodes * _FOR_EACH_NODE, (self.bucket_mb or math.inf) * 2**20 / 2)
        kept = groups[:1]
        for group in groups[1:]:
            can_join = group[0].dtype == kept[-1][0].dtype and _bytes_of(kept[-1]) < _LEAST_BYTES
            if can_join and _bytes_of(group) < least:
                kept[-1] += group
            else:
                kept.append(group)
        return kept

    def _bucket_sizes(self, gradient_bytes: int) -> Iterator[float]:
        size = self.bucket_mb * 2**20 if self.bucket_mb else _DEFAULT_BUCKET
        if not self.has_network:
            return itertools.repeat(size)
        least = self._carried(_LEAST_SECONDS) or _LEAST_BYTES
        least = min(size, max(least, self.nodes * _FOR_EACH_NODE) if self.ordered else least)
        size = size if self.bucket_mb else min(size, gradient_bytes / _BUCKETS)
        return (max(share * size, least) for share in itertools.chain(_FIRST_BUCKETS, itertools.repeat(1)))

    def _carried(self, seconds: float) -> float | None:
        """Return the bytes that the link carries in that time and a sum's delays, if that is known."""
        delays = 2 * (self.nodes - 1) * 2 * self.link_delay  # a hop crosses two links
        # Ordered sums wait for only two hops, and several of them wait at once.
        seconds += 2 * self.link_delay if self.ordered else _OVER_DELAYS * delays
        return self.link_bytes_per_second and self.link_bytes_per_second * seconds


def _bytes_of(parameters: Sequence[Any]) -> int:
    return sum(parameter.nbytes for parameter in parameters)
