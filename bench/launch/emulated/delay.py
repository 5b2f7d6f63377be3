"""A link's delay: a relay that holds each packet for a while.

Many kernels lack netem, and this needs neither a module nor a tap device. It passes TCP's large
packets on whole, so it keeps up with fast links.
"""

import heapq
import itertools
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from bench.system.fork import die_with_parent

_EVERY_PROTOCOL = 3
_SOL_PACKET, _PACKET_VNET_HDR = 263, 15


def delay_packets(enter: Callable[[], None], gaps: Sequence[tuple[str, str, float]]) -> None:
    """Carry packets both ways between each gap's two interfaces, until killed."""
    enter()
    die_with_parent()
    os.setsid()
    routes: dict[socket.socket, tuple[socket.socket, float]] = {}
    for *ends, seconds in gaps:
        near, far = map(_listen, ends)
        routes |= {near: (far, seconds), far: (near, seconds)}
    queue: list[tuple[float, int, socket.socket, bytes]] = []
    arrivals = itertools.count()
    while True:
        timeout = max(0.0, queue[0][0] - time.monotonic()) if queue else None
        for source in select.select(list(routes), [], [], timeout)[0]:
            target, seconds = routes[source]
            with suppress(OSError):  # until there is nothing more to read
                while packet := source.recv(2**17):
                    heapq.heappush(queue, (time.monotonic() + seconds, next(arrivals), target, packet))
        while queue and queue[0][0] <= time.monotonic():
            _, _, target, packet = heapq.heappop(queue)
            with suppress(OSError):  # a lost packet, which TCP sends again
                target.send(packet)


def _listen(interface: str) -> socket.socket:
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    end.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
    end.bind((interface, _EVERY_PROTOCOL))
    end.setblocking(False)
    return end
