"""A rough measurement of the network, for a job that was not told its link's rate and delay.

The first rank sends the last ever larger messages, and times the answers. The figures only choose the sizes
of buckets and chunks, for which a factor of two matters little.
"""

import time
from dataclasses import replace

import torch
import torch.distributed as dist

from bench.parallel.engine import EngineConfig
from bench.parallel.transport.peers import Peers

_PINGS = 4
_SIZES = [1] * _PINGS + [2**power for power in range(13, 25)]
# It ends when two messages in a row have kept the link busy for this long, and for a round trip.
_ENOUGH_SECONDS = 0.02
_LINKS_IN_ROUND_TRIP = 4


def measure_link(options: EngineConfig) -> EngineConfig:
    """Return the options with the link's rate and delay, alike on all ranks. All must call this.

    They stay as they are if they have a rate or no network, and unless the sums are ordered ones over gloo:
    the bits of a ring would come to depend on the clock.
    """
    is_wanted = options.has_network and options.ordered and options.transport == "gloo"
    if not is_wanted or options.link_bytes_per_second or options.world_size == 1:
        return options
    last = options.world_size - 1
    peers = Peers(range(options.world_size), options.timeout)
    figures = torch.zeros(2, dtype=torch.float64)
    if options.ranks[0] == 0:
        figures = figures.new_tensor(_rate_and_round_trip(peers, last))
    elif options.ranks[0] == last:
        _answer(peers, 0)
    dist.broadcast(figures, 0, peers.group)
    rate, round_trip = figures.tolist()
    return replace(options, link_bytes_per_second=rate, link_delay=round_trip / _LINKS_IN_ROUND_TRIP)


def _rate_and_round_trip(peers: Peers, other: int) -> tuple[float, float]:
    """Send messages of ones until enough is known, and then a zero."""
    seconds: list[float] = []
    for size in _SIZES:
        seconds.append(_ask(peers, other, torch.ones(size, dtype=torch.uint8)))
        round_trip = min(seconds)
        if len(seconds) >= _PINGS + 2 and min(seconds[-2:]) > 2 * round_trip + _ENOUGH_SECONDS:
            break
    _ask(peers, other, torch.zeros(1, dtype=torch.uint8))
    last_two = list(zip(_SIZES, seconds, strict=False))[-2:]
    return max(size / max(taken - round_trip, taken / 2) for size, taken in last_two), round_trip


def _ask(peers: Peers, other: int, content: torch.Tensor) -> float:
    answer = peers.receive(torch.empty(1), other)
    started = time.perf_counter()
    peers.finish(peers.send(content, other), answer)
    return time.perf_counter() - started


def _answer(peers: Peers, other: int) -> None:
    """Answer each message, up to the zero. gloo lets a message be shorter than the room for it."""
    room = torch.empty(_SIZES[-1], dtype=torch.uint8)
    while True:
        peers.finish(peers.receive(room, other))
        peers.finish(peers.send(torch.zeros(1), other))
        if not room[0]:
            return
