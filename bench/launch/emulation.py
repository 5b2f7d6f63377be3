"""Emulated hosts on one switch, each behind a link that is shaped in both directions. They need no root.

Each host and the switch is a network namespace. The namespaces live only as open descriptors of the launcher
and its children, so none can be left behind. A link is a veth pair with a token bucket at each end.

Each host also has an unshaped interface for the run's bookkeeping and the verifier's evidence, so that
neither takes the link's time or shows in its byte counts.
"""

import heapq
import itertools
import multiprocessing
import os
import select
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import psutil

from bench.config.links import Link
from bench.errors import BadInput
from bench.parallel.limits import FRAME_BYTES, burst_bytes
from bench.records import MeasuredLink
from bench.system.namespaces import NEW_NET, NEW_USER, bring_loopback_up, enter, unshare, unshare_user
from bench.system.processes import die_with_parent, in_child

SHAPED, UNSHAPED = "eth0", "eth1"
# A link that carries less of its rate has fallen short. TCP's payload is at most 96% of it.
LEAST_SHARE_OF_RATE = 0.8
_SWITCH = -1  # the namespace after the hosts'
_SWITCH_ADDRESS = "10.77.0.254"
_MEASURED_SECONDS = 0.2
# TCP needs some round trips to reach the link's rate.
_SETTLING_SECONDS, _SETTLING_ROUND_TRIPS = 0.05, 14
_MOST_REORDERING = 300  # in frames: Linux's own limit
# From Linux's headers. The socket module lacks them.
_ETH_P_ALL, _SOL_PACKET, _PACKET_VNET_HDR = 3, 263, 15


def address_of(host: int) -> str:
    return f"10.77.0.{host + 1}"


@dataclass(frozen=True)
class Network:
    """Emulated hosts. Each has the link and the namespace with its number."""

    links: Sequence[Link]
    user: int  # the descriptor of a user namespace
    spaces: Sequence[int]  # those of the network namespaces that it owns
    # The links are so many times slower than they say. Rates and delays are given as if they were not.
    time_scale: float = 1.0

    def enter(self, host: int) -> None:
        """Move this thread there for good. The first call must come from a process with one thread."""
        enter(self.user, NEW_USER)
        enter(self.spaces[host], NEW_NET)

    def configure(self, host: int, program: str, commands: Sequence[str]) -> None:
        """Run `ip` or `tc` commands on a host, or on the switch."""
        found = shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
        if found is None:
            raise _refusal(f"{program} is not installed", "Install iproute2 (on Fedora, also iproute-tc)")
        result = subprocess.run(
            [found, "-batch", "-"],
            input="\n".join(commands) + "\n",
            capture_output=True,
            text=True,
            pass_fds=[self.user, *self.spaces],
            preexec_fn=lambda: self.enter(host),
        )
        if result.returncode:
            reason = result.stderr.strip().partition("\n")[0].rstrip(".")
            raise _refusal(f"{program} says: {reason}", "Have root run modprobe -a veth bridge sch_tbf")

    def shape(
        self, host: int, bits_per_second: float, directions: Sequence[str] = ("send", "receive")
    ) -> None:
        """Set the rate of a host's link."""
        bits_per_second /= self.time_scale
        queue = max(int(0.1 * (bits_per_second / 8)), 2**18)
        shaper = f"root tbf rate {bits_per_second:.0f}bit burst {burst_bytes(bits_per_second)} limit {queue}"
        ends = {"send": (host, SHAPED), "receive": (_SWITCH, f"port{host}")}
        for space, card in (ends[direction] for direction in directions):
            self.configure(space, "tc", [f"qdisc replace dev {card} {shaper}"])

    def traffic(self) -> list[tuple[int, int]]:
        """Return the bytes that each host has sent and received on its link."""

        def counters(host: int) -> tuple[int, int]:
            self.enter(host)
            card = psutil.net_io_counters(pernic=True, nowrap=False)[SHAPED]
            return card.bytes_sent, card.bytes_recv

        return in_child(lambda: [counters(host) for host in range(len(self.links))])

    def measure(self) -> list[MeasuredLink]:
        """Return what each link really carries between its host and the switch, while all are in use."""

        def all_at_once() -> list[MeasuredLink]:
            self.enter(_SWITCH)
            with ThreadPoolExecutor(len(self.links)) as pool:
                return list(pool.map(self._measure_link, range(len(self.links))))

        return in_child(all_at_once)

    def _measure_link(self, host: int) -> MeasuredLink:
        link, scale = self.links[host], self.time_scale
        inside, outside = self._connect(host)
        round_trip = min(_round_trip(inside, outside) for _ in range(3)) / scale
        up = scale * _bits_per_second(inside, outside, link.delay * scale)
        inside, outside = self._connect(host)
        down = scale * _bits_per_second(outside, inside, link.delay * scale)
        return MeasuredLink(link.host, link.bits_per_second, link.delay, up, down, round_trip)

    def _connect(self, host: int) -> tuple[socket.socket, socket.socket]:
        """Return the host's and the switch's end of a new TCP connection."""
        self.enter(_SWITCH)
        with socket.create_server((_SWITCH_ADDRESS, 0)) as listener:
            self.enter(host)
            inside = socket.create_connection(listener.getsockname(), timeout=30)
            outside = listener.accept()[0]
        outside.settimeout(30)
        return inside, outside


@contextmanager
def emulated_network(links: Sequence[Link], time_scale: float = 1.0) -> Iterator[Network]:
    """Make a host for each link, or raise `BadInput` if this machine cannot."""
    with ExitStack() as cleanup:
        user, *spaces = _new_namespaces(len(links) + 1)
        for descriptor in (user, *spaces):
            cleanup.callback(os.close, descriptor)
        network = Network(links, user, spaces, time_scale)
        # The shaper would cut a packet larger than its burst into single frames, which costs far more CPU.
        slowest = min(link.bits_per_second for link in links) / time_scale
        small = f"gso_max_segs {min(burst_bytes(slowest) // (2 * FRAME_BYTES), 64)}"
        network.configure(_SWITCH, "ip", [*_cabling(network), f"link set dev shaped {small}"])
        for host, link in enumerate(links):
            addresses = {SHAPED: address_of(host), UNSHAPED: f"10.78.0.{host + 1}"}
            commands = [f"address add {address}/24 dev {name}" for name, address in addresses.items()]
            commands += [f"link set dev {name} up" for name in ("lo", *addresses)]
            network.configure(host, "ip", [*commands, f"link set dev {SHAPED} {small}", _route(SHAPED)])
            network.shape(host, link.bits_per_second)
        if any(link.delay for link in links):
            in_child(partial(_tolerate_reordering, network))
            relay = multiprocessing.get_context("fork").Process(target=_delay_packets, args=(network,))
            relay.start()
            cleanup.callback(relay.join)
            cleanup.callback(relay.kill)
        yield network


@contextmanager
def private_loopback(hosts: int) -> Iterator[Network]:
    """Make one network that has nothing but loopback, for so many hosts to share."""
    user, space = _new_namespaces(1)
    network = Network([], user, [space] * hosts)

    def switch_on() -> None:
        network.enter(0)
        bring_loopback_up()

    try:
        in_child(switch_on)
        yield network
    finally:
        os.close(user)
        os.close(space)


@cache
def try_emulation() -> None:
    """Raise `BadInput`, which names the fix, unless this machine can make a host and shape its link."""
    with emulated_network([Link("trial", 1e9, 0)]):
        pass


def _new_namespaces(count: int) -> list[int]:
    """Return the descriptors of a user namespace and its networks. A child makes them, so this stays put."""
    receiver, sender = socket.socketpair()

    def make() -> None:
        unshare_user(as_root=True)
        opened = [os.open("/proc/self/ns/user", os.O_RDONLY)]
        for _ in range(count):
            unshare(NEW_NET)
            opened.append(os.open("/proc/self/ns/net", os.O_RDONLY))
        socket.send_fds(sender, [b"."], opened)

    with receiver, sender:
        try:
            in_child(make)
        except OSError as error:
            raise _refusal(
                f"the kernel refuses user and network namespaces ({error.strerror})",
                "Allow them (sysctl user.max_user_namespaces; on Ubuntu, "
                "kernel.apparmor_restrict_unprivileged_userns=0; in Docker, a seccomp profile with unshare)",
            ) from error
        descriptors = socket.recv_fds(receiver, 1, count + 1)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors


def _refusal(reason: str, fix: str) -> BadInput:
    return BadInput(
        f"launcher=emulated cannot work here: {reason}. {fix}, or use launcher=local without link."
    )


def _cabling(network: Network) -> Iterator[str]:
    """Yield the `ip` commands that make the switch's two bridges, and a cable from each to every host."""
    for bridge in ("shaped", "unshaped"):
        yield f"link add name {bridge} type bridge"
        yield f"link set dev {bridge} up"
    yield f"address add {_SWITCH_ADDRESS}/24 dev shaped"
    yield _route("shaped")
    for host, link in enumerate(network.links):
        inside = f"netns /proc/self/fd/{network.spaces[host]}"
        if link.delay:  # the cable has a gap, which `_delay_packets` bridges
            yield f"link add name port{host} type veth peer name near{host}"
            yield f"link add name far{host} type veth peer name {SHAPED} {inside}"
            yield f"link set dev near{host} up"
            yield f"link set dev far{host} up"
        else:
            yield f"link add name port{host} type veth peer name {SHAPED} {inside}"
        yield f"link add name side{host} type veth peer name {UNSHAPED} {inside}"
        yield f"link set dev port{host} up master shaped"
        yield f"link set dev side{host} up master unshaped"


def _route(interface: str) -> str:
    # It has Linux's usual congestion control, whatever this machine's is, so that figures carry over.
    return f"route replace 10.77.0.0/24 dev {interface} congctl cubic"


def _tolerate_reordering(network: Network) -> None:
    """Keep TCP from taking a packet that was overtaken for a lost one.

    Unlike a cable, a veth pair has a queue for each core, so now and then it swaps two packets. TCP then
    slows down, and behind a delay it takes many seconds to recover. With this it first waits a quarter of
    a round trip, as it does anyway on a connection that has once seen such a swap.
    """
    for host in range(len(network.spaces)):
        network.enter(host)
        with suppress(OSError):  # a container may forbid it, and timings then vary more
            Path("/proc/sys/net/ipv4/tcp_reordering").write_text(str(_MOST_REORDERING))


def _delay_packets(network: Network) -> None:
    """Carry packets both ways across the gap in each delayed cable, and hold each for the link's delay.

    Many kernels lack netem, and this needs neither a module nor a tap device. It passes TCP's large packets
    on whole, so it keeps up with fast links. It runs until it is killed.
    """
    network.enter(_SWITCH)
    die_with_parent()
    os.setsid()
    routes: dict[socket.socket, tuple[socket.socket, float]] = {}
    for host, link in enumerate(network.links):
        if link.delay:
            near, far = _packet_socket(f"near{host}"), _packet_socket(f"far{host}")
            delay = link.delay * network.time_scale
            routes |= {near: (far, delay), far: (near, delay)}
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


def _packet_socket(interface: str) -> socket.socket:
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    end.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
    end.bind((interface, _ETH_P_ALL))
    end.setblocking(False)
    return end


def _round_trip(inside: socket.socket, outside: socket.socket) -> float:
    started = time.perf_counter()
    inside.sendall(b".")
    outside.sendall(outside.recv(1))
    inside.recv(1)
    return time.perf_counter() - started


def _bits_per_second(sender: socket.socket, receiver: socket.socket, delay: float) -> float:
    """Flood a connection, and return its rate once TCP has settled. This closes both ends."""
    buffer = bytearray(2**22)

    def flood() -> None:
        with sender, suppress(OSError):  # until the receiver hangs up
            while True:
                sender.sendall(bytes(2**16))

    def receive_for(seconds: float) -> float:
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            count += receiver.recv_into(buffer)
        return 8 * count / elapsed

    flooding = threading.Thread(target=flood)
    flooding.start()
    with receiver:
        receive_for(_SETTLING_SECONDS + _SETTLING_ROUND_TRIPS * 2 * delay)
        rate = receive_for(max(_MEASURED_SECONDS, 4 * delay))
    flooding.join()
    return rate
