"""Sums in rank order over gloo, for the bytes of a ring.

A ring adds each element in an order that depends on where the element lies, so from three ranks on its bits
are not the reference's. Here each rank owns a slice of the tensor. In the first leg all ranks send it their
part of that slice, which it adds up in order and divides. In the second it sends the result to all. Of n
ranks, each so sends 2(n-1)/n times the tensor, as in a ring, but in two rounds instead of 2(n-1).

A large tensor travels in pieces, each of which has a part of every slice. One thread sees a piece through,
so the threads bound the memory for the parts that arrive. They ask for their messages at once, since gloo
sends nothing unasked. But only a window of pieces may be in its first leg at a time. Otherwise the second
leg of an urgent piece would queue behind the first legs of all later ones.
"""

import itertools
import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bench.parallel.engine import EngineConfig
from bench.parallel.transport.arithmetic import add_in_order, as_real, divide, even_slices, nodes_of
from bench.parallel.transport.interface import InTurn, Pending, Reducing, SlicedTransport
from bench.parallel.transport.peers import TAGS, Peers, Transfer
from bench.parallel.transport.workers import Task, Workers

# Without a network there is no delay to cover, and further threads only take turns on the cores.
_THREADS, _THREADS_ON_ONE_MACHINE = 8, 2
# Two ranks can swap whole tensors and both add them up: the same bytes in one round, for twice the additions.
_LARGEST_SWAP = 2**20


@dataclass(frozen=True)
class _Legs:
    """What one thread does: either leg or both, for one part of each owner's slice."""

    parts: Sequence[Tensor]  # by owner
    divisor: int = 1
    reduces: bool = False
    shares: bool = False
    swaps: bool = False  # both parts are the whole tensor


class OrderedTransport(SlicedTransport):
    """Each of these ranks owns a slice. Every rank must make it, and only those may use it."""

    def __init__(self, options: EngineConfig, ranks: Sequence[int]) -> None:
        self._peers = Peers(ranks, options.timeout)
        self._nodes = nodes_of(options.ranks_per_node, ranks)
        self._owners = len(ranks)
        self.owner = ranks.index(options.ranks[0]) if options.ranks[0] in ranks else None
        # Each rank begins with its next neighbour, so that not all send to the same one at once.
        self._others = [((self.owner or 0) + step) % len(ranks) for step in range(1, len(ranks))]
        self._threads = _THREADS if options.has_network else _THREADS_ON_ONE_MACHINE
        self._workers = Workers(0 if self.owner is None else self._threads, self._peers)
        cuts = replace(options.cuts, ordered=True)
        self._piece_bytes, self._window_bytes = cuts.piece_bytes, cuts.window_bytes
        self._tags = itertools.count()
        self._window: deque[tuple[threading.Event, int]] = deque()  # the latest pieces' arrivals and bytes

    def slices(self, length: int) -> list[range]:
        return even_slices(length, self._owners)

    def start_sum(self, tensor: Tensor, name: str, divisor: int = 1, after: Pending | None = None) -> Pending:
        if self._owners == 2 and tensor.nbytes <= min(self._piece_bytes, _LARGEST_SWAP):
            return self._start(
                _Legs([tensor.detach().view(-1)] * 2, divisor, reduces=True, swaps=True), after
            )
        pieces = [_Legs(parts, divisor, reduces=True, shares=True) for parts in self._cut(tensor)]
        return InTurn([self._start(piece, after).wait for piece in pieces])

    def start_reducing(self, tensor: Tensor, divisor: int = 1, after: Pending | None = None) -> Reducing:
        cut = self._cut(tensor)
        firsts = [self._start(_Legs(parts, divisor, reduces=True), after) for parts in cut]

        def share() -> Pending:
            pairs = zip(cut, firsts, strict=True)
            return InTurn([self._start(_Legs(parts, shares=True), first).wait for parts, first in pairs])

        return Reducing(InTurn([first.wait for first in firsts]), share)

    def broadcast(self, tensor: Tensor, name: str) -> None:
        self._peers.group.broadcast(as_real(tensor), 0).wait()

    def _cut(self, tensor: Tensor) -> list[Sequence[Tensor]]:
        """Return each piece's parts."""
        slices = tensor.detach().view(-1).split_with_sizes(list(map(len, self.slices(tensor.numel()))))
        count = math.ceil(tensor.nbytes / self._piece_bytes)
        if count <= 1:
            return [slices]
        return list(zip(*(whole.tensor_split(count) for whole in slices), strict=True))

    def _start(self, piece: _Legs, after: Pending | None) -> Task:
        size = piece.parts[0].nbytes if piece.swaps else sum(part.nbytes for part in piece.parts)
        before = [after] if after else []
        while self._window and size + sum(taken for _, taken in self._window) > self._window_bytes:
            before.append(self._window.popleft()[0])
        if len(self._window) == self._threads:
            self._window.popleft()
        arrived = threading.Event()
        self._window.append((arrived, size))
        job = partial(self._exchange, piece, next(self._tags) % TAGS, before, arrived)
        return self._workers.start(job, piece.parts[0].device)

    def _exchange(self, piece: _Legs, tag: int, before: Sequence[Pending], arrived: threading.Event) -> None:
        """Ask for the piece's messages, wait for its turn, and then make its legs.

        An owner's result can go straight into the tensor, since it comes only after the part that it
        replaces has left.
        """
        assert self.owner is not None
        peers, parts, own = self._peers, piece.parts, piece.parts[self.owner]
        senders = self._others[::-1] if len(own) else []
        owners = [owner for owner in self._others if len(parts[owner])]
        terms = {self.owner: own}
        arriving: list[Transfer] = []
        rest: list[Transfer] = []
        try:
            if piece.reduces:
                terms |= {sender: torch.empty_like(own) for sender in senders}
                arriving = [peers.receive(terms[sender], sender, tag) for sender in senders]
            if piece.shares:
                rest += [peers.receive(parts[owner], owner, tag) for owner in owners]
            for pending in before:
                pending.wait()
            if piece.reduces:
                leaving = [peers.send(parts[owner], owner, tag) for owner in owners]
                (arriving if piece.swaps else rest).extend(leaving)  # a swap's sum overwrites what it sends
                peers.finish(*arriving)
                if len(own):
                    total = add_in_order([terms[place] for place in sorted(terms)], self._nodes)
                    divide(total, piece.divisor, own)
            if piece.shares:
                result = peers.sendable(own)
                rest += [peers.send(result, receiver, tag) for receiver in reversed(senders)]
            if piece.reduces:
                arrived.set()
            peers.finish(*rest)
        finally:
            arrived.set()
