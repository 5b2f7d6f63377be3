"""Hosts on one switch, each behind a link that is shaped in both directions.

Each host also has an unshaped interface for the run's bookkeeping and the verifier's evidence, so that
neither takes the link's time or shows in its byte counts.
"""

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from bench.config.links import Link
from bench.launch.emulated.delay import delay_packets
from bench.launch.emulated.namespaces import Namespaces, new_namespaces
from bench.parallel.limits import FRAME_BYTES, burst_bytes
from bench.system.fork import in_child

SHAPED, UNSHAPED = "eth0", "eth1"
SWITCH = -1  # the namespace after the hosts'
SWITCH_ADDRESS = "10.77.0.254"
DIRECTIONS = ("send", "receive")


def address_of(host: int) -> str:
    return f"10.77.0.{host + 1}"


@dataclass(frozen=True)
class Network:
    spaces: Namespaces
    links: Sequence[Link]

    def shape(self, host: int, bits_per_second: float, directions: Sequence[str] = DIRECTIONS) -> None:
        rate = bits_per_second / 8
        burst = burst_bytes(bits_per_second)
        shaper = f"root tbf rate {bits_per_second:.0f}bit burst {burst} limit {max(int(0.1 * rate), 2**18)}"
        ends = {"send": (host, SHAPED), "receive": (SWITCH, f"port{host}")}
        for space, card in map(ends.__getitem__, directions):
            self.spaces.configure(space, "tc", [f"qdisc replace dev {card} {shaper}"])

    def traffic(self) -> list[tuple[int, int]]:
        """The bytes that each host has sent and received on its link."""

        def counters(host: int) -> tuple[int, int]:
            self.spaces.enter(host)
            card = psutil.net_io_counters(pernic=True, nowrap=False)[SHAPED]
            return card.bytes_sent, card.bytes_recv

        return in_child(lambda: [counters(host) for host in range(len(self.links))])


@contextmanager
def emulated_network(links: Sequence[Link]) -> Iterator[Network]:
    with new_namespaces(len(links) + 1) as spaces:
        spaces.configure(SWITCH, "ip", list(_cabling(links, spaces)))
        network = Network(spaces, links)
        # The shaper would cut a packet larger than its burst into single frames, which costs far more CPU.
        slowest = min(link.bits_per_second for link in links)
        small = f"gso_max_segs {min(burst_bytes(slowest) // (2 * FRAME_BYTES), 64)}"
        spaces.configure(SWITCH, "ip", [f"link set dev shaped {small}"])
        for host, link in enumerate(links):
            addresses = {SHAPED: address_of(host), UNSHAPED: f"10.78.0.{host + 1}"}
            commands = [f"address add {address}/24 dev {name}" for name, address in addresses.items()]
            commands += ["link set lo up", *map(_up, addresses)]
            spaces.configure(host, "ip", [*commands, f"link set dev {SHAPED} {small}", _route(SHAPED)])
            network.shape(host, link.bits_per_second)
        gaps = [(f"near{n}", f"far{n}", link.delay) for n, link in enumerate(links) if link.delay]
        if not gaps:
            yield network
            return
        context = multiprocessing.get_context("fork")
        relay = context.Process(target=delay_packets, args=(lambda: spaces.enter(SWITCH), gaps))
        relay.start()
        try:
            yield network
        finally:
            relay.kill()
            relay.join()


def _cabling(links: Sequence[Link], spaces: Namespaces) -> Iterator[str]:
    for bridge in ("shaped", "unshaped"):
        yield f"link add name {bridge} type bridge"
        yield _up(bridge)
    yield f"address add {SWITCH_ADDRESS}/24 dev shaped"
    yield _route("shaped")
    for host, link in enumerate(links):
        inside = f"netns {spaces.path(host)}"
        if link.delay:  # the cable has a gap, which the relay bridges
            yield f"link add name port{host} type veth peer name near{host}"
            yield f"link add name far{host} type veth peer name {SHAPED} {inside}"
            yield from map(_up, (f"near{host}", f"far{host}"))
        else:
            yield f"link add name port{host} type veth peer name {SHAPED} {inside}"
        yield f"link add name side{host} type veth peer name {UNSHAPED} {inside}"
        yield f"{_up(f'port{host}')} master shaped"
        yield f"{_up(f'side{host}')} master unshaped"


def _route(interface: str) -> str:
    """With Linux's usual congestion control, whatever this machine's is, so that figures carry over."""
    return f"route replace 10.77.0.0/24 dev {interface} congctl cubic"


def _up(interface: str) -> str:
    return f"link set dev {interface} up"
