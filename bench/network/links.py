"""Measures bandwidth and latency between hosts, in disjoint pairs at once.

Within a pair, each rank sends to the rank in the same place on the other host, all at once, so that every
network card of a host takes part. The ranks of a pair agree on sizes among themselves: a slow pair holds up
no other, and a round takes no longer with more hosts.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.records.network import Links
from bench.system.collectives import all_gather_object, barrier, new_group, receive_count, send_count

_PINGS = 10
# A transfer lasts this long, and for so many round trips that TCP has reached its rate.
_SECONDS, _ROUND_TRIPS, _MOST_SECONDS = 0.15, 10, 2
_TRANSFERS = 2
_FIRST_BYTES, _MOST_GROWTH = 2**14, 8
_MESSAGE_BYTES = {"cpu": 2**24, "cuda": 2**28}


class Wire:
    """The transport that training would use, on connections of its own. All ranks must make it together."""

    def __init__(self, transport: str) -> None:
        self.group = new_group(transport)
        # The others send from host memory, also in training.
        self.device = torch.device("cuda" if transport == "nccl" else "cpu")
        self.synchronize = torch.get_device_module(self.device).synchronize
        # NCCL sets a group up in its first operation, which all ranks must therefore join.
        dist.all_reduce(torch.zeros(1, device=self.device), group=self.group)
        self.synchronize()

    def send(self, tensors: Sequence[Tensor], peer: int) -> None:
        self._complete(dist.isend, tensors, peer)

    def receive(self, tensors: Sequence[Tensor], peer: int) -> None:
        self._complete(dist.irecv, tensors, peer)

    def _complete(self, operation: Callable[..., Any], tensors: Sequence[Tensor], peer: int) -> None:
        for work in dist.batch_isend_irecv([dist.P2POp(operation, t, peer, self.group) for t in tensors]):
            work.wait()
        self.synchronize()


def rounds(hosts: int) -> Iterator[list[tuple[int, int]]]:
    """Yield the rounds of a tournament in which every two hosts meet once, and none twice in a round."""
    circle = hosts - 1 + hosts % 2  # they turn around one more, which is absent if their number is odd
    for turn in range(circle if hosts > 1 else 0):
        across = (((turn + step) % circle, (turn - step) % circle) for step in range(1, circle // 2 + 1))
        yield [pair for pair in ((turn, circle), *across) if max(pair) < hosts]


def measure_links(
    wire: Wire, worker_hosts: Sequence[int], after_round: Callable[[], None], most_rounds: int | None = None
) -> Links:
    """Return the rate and latency of every pair that met. All ranks must call it, with each rank's host."""
    rank = dist.get_rank()
    hosts = range(max(worker_hosts) + 1)
    by_host = [[r for r, where in enumerate(worker_hosts) if where == host] for host in hosts]
    # Equally many on each, or a host with fewer ranks might seem slower.
    by_host = [ranks[: min(map(len, by_host))] for ranks in by_host]
    buffer = torch.zeros(_MESSAGE_BYTES[wire.device.type], dtype=torch.uint8, device=wire.device)
    own = worker_hosts[rank]
    found: list[tuple[int, int, float, float]] = []
    for pairs in itertools.islice(rounds(len(hosts)), most_rounds):
        pair = next((pair for pair in pairs if own in pair and rank in by_host[own]), None)
        directions = list(itertools.permutations(pair or (), 2))
        barrier()
        round_trip = min((_round_trip(wire, by_host[a], by_host[b]) for a, b in directions), default=0)
        barrier()  # no pair floods the switch, or shared cores, while another still pings
        for source, target in directions:
            if rank == by_host[target][0]:
                rate = _lead_transfers(wire, buffer, by_host[source], by_host[target], round_trip)
                found.append((source, target, 8 * rate, round_trip / 2))
            else:
                _join_transfers(wire, buffer, by_host[source], by_host[target])
        after_round()
    links = Links.empty(len(hosts))
    for source, target, rate, latency in itertools.chain.from_iterable(all_gather_object(found)):
        links.bits_per_second[source][target] = rate
        links.latency[source][target] = latency
    return links


def _round_trip(wire: Wire, askers: Sequence[int], answerers: Sequence[int]) -> float:
    """Return the quickest of several round trips, or infinity on the side that only answers."""
    rank = dist.get_rank()
    token = [torch.zeros(1, device=wire.device)]
    quickest = float("inf")
    for _ in range(_PINGS):
        if rank in askers:
            peer = answerers[askers.index(rank)]
            started = time.perf_counter()
            wire.send(token, peer)
            wire.receive(token, peer)
            quickest = min(quickest, time.perf_counter() - started)
        else:
            peer = askers[answerers.index(rank)]
            wire.receive(token, peer)
            wire.send(token, peer)
    return quickest


def _lead_transfers(
    wire: Wire, buffer: Tensor, senders: Sequence[int], receivers: Sequence[int], round_trip: float
) -> float:
    """As the first receiver, order ever larger transfers until they last. Return the bytes a second."""
    goal = min(max(_SECONDS, _ROUND_TRIPS * round_trip), _MOST_SECONDS)
    others = [*receivers[1:], *senders]
    size = _FIRST_BYTES
    rates: list[float] = []
    while len(rates) < _TRANSFERS:
        started = time.perf_counter()
        for rank in others:
            send_count(size, rank)
        wire.receive(_messages(buffer, size), senders[0])
        for rank in receivers[1:]:
            receive_count(rank)
        seconds = max(time.perf_counter() - started - round_trip, goal / _MOST_GROWTH)
        if seconds >= 0.7 * goal:
            rates.append(len(senders) * size / seconds)
        size = max(1, round(size * goal / seconds))
    for rank in others:
        send_count(0, rank)
    return max(rates)


def _join_transfers(wire: Wire, buffer: Tensor, senders: Sequence[int], receivers: Sequence[int]) -> None:
    """Send or receive each size that the first receiver orders, until it orders 0."""
    rank = dist.get_rank()
    while size := receive_count(receivers[0]):
        if rank in senders:
            wire.send(_messages(buffer, size), receivers[senders.index(rank)])
        else:
            wire.receive(_messages(buffer, size), senders[receivers.index(rank)])
            send_count(size, receivers[0])


def _messages(buffer: Tensor, size: int) -> list[Tensor]:
    """Return views of the buffer, as often as is needed to make up `size` bytes."""
    return [buffer[: size - start] for start in range(0, size, len(buffer))]
