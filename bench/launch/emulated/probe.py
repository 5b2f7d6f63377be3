"""What each link really carries, measured with TCP between the host and the switch."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from bench.config.links import Link
from bench.launch.emulated.network import SWITCH, SWITCH_ADDRESS, Network
from bench.records import MeasuredLink
from bench.system.fork import in_child

_SECONDS = 0.2
# TCP needs some round trips to reach the link's rate.
_SETTLING_SECONDS, _SETTLING_ROUND_TRIPS = 0.05, 14


def measure(network: Network) -> list[MeasuredLink]:
    def all_at_once() -> list[MeasuredLink]:
        network.spaces.enter(SWITCH)
        with ThreadPoolExecutor(len(network.links)) as pool:
            return list(pool.map(lambda host: _measure(network, host), range(len(network.links))))

    return in_child(all_at_once)


def _measure(network: Network, host: int) -> MeasuredLink:
    link = network.links[host]

    def connect() -> tuple[socket.socket, socket.socket]:
        network.spaces.enter(SWITCH)
        with socket.create_server((SWITCH_ADDRESS, 0)) as listener:
            network.spaces.enter(host)
            ends = socket.create_connection(listener.getsockname(), timeout=30), listener.accept()[0]
        ends[1].settimeout(30)
        return ends

    inside, outside = connect()
    round_trip = min(_round_trip(inside, outside) for _ in range(3))
    up = _bits_per_second(inside, outside, link)
    inside, outside = connect()
    down = _bits_per_second(outside, inside, link)
    return MeasuredLink(link.host, link.bits_per_second, link.delay, up, down, round_trip)


def _round_trip(inside: socket.socket, outside: socket.socket) -> float:
    started = time.perf_counter()
    inside.sendall(b".")
    outside.sendall(outside.recv(1))
    inside.recv(1)
    return time.perf_counter() - started


def _bits_per_second(sender: socket.socket, receiver: socket.socket, link: Link) -> float:
    def flood() -> None:
        with sender, suppress(OSError):  # until the receiver hangs up
            while True:
                sender.sendall(bytes(2**16))

    def receive_for(seconds: float) -> float:
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            count += receiver.recv_into(buffer)
        return 8 * count / elapsed

    buffer = bytearray(2**22)
    flooding = threading.Thread(target=flood)
    flooding.start()
    with receiver:
        receive_for(_SETTLING_SECONDS + _SETTLING_ROUND_TRIPS * 2 * link.delay)
        rate = receive_for(max(_SECONDS, 4 * link.delay))
    flooding.join()
    return rate
