"""How a script's ranks find each other before they have a group of ours, and learn where each of them is.

All of it goes through a store of torch's. A gloo group would not do, since gloo listens on whatever the
host's name resolves to, which is often loopback, until it is told the interface that is found here.
"""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import msgspec
import torch.distributed as dist

from bench.errors import BadInput, RunFailure, listed
from bench.system import membership
from bench.system.membership import Membership
from bench.system.processes import LOOPBACK, Deadline

_LONGEST_PAUSE = 0.05
_SECONDS_TO_GREET = 2


@dataclass(frozen=True)
class Seat:
    """Where one rank is."""

    hostname: str
    network: str  # the same for all processes that share a loopback interface
    node: str  # the launcher's number for its node, if it gives one
    addresses: tuple[str, ...]  # of its cards, without loopback
    chosen: str | None  # the address of the card that the user named
    routed: str | None  # the address from which it reaches the store, if that is on another host
    gpu: str | None  # the UUID of the GPU that it would give NCCL
    refusal: str | None  # why it cannot take part


def own_seat(store: dist.Store, gpu: str | None) -> Seat:
    chosen = refusal = None
    try:
        chosen = membership.chosen_address(None)
    except BadInput as error:  # every rank raises it, after the roll call
        refusal = str(error)
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    every = [address for addresses in membership.cards().values() for address in addresses]
    return Seat(
        hostname=socket.gethostname(),
        network=f"{kernel} {Path('/proc/thread-self/ns/net').readlink()}",
        node=os.environ.get("GROUP_RANK", os.environ.get("SLURM_NODEID", "")),
        addresses=tuple(address for address in every if not membership.is_loopback(address)),
        chosen=chosen,
        routed=_first_route(_addresses_of(store), every),
        gpu=gpu,
        refusal=refusal,
    )


def own_address(seats: Sequence[Seat], rank: int) -> str:
    """Return the address at which the other ranks can reach this one.

    Unless the user named a card, it is that of the route to the store, by which this host is known to have
    reached another. The store's own host takes its route back to such an address. Only ranks that met in a
    file have neither, and go by the other hosts' cards, leaving out a container bridge that all of them have.
    """
    own = seats[rank]
    others = [seat for seat in seats if seat.network != own.network]
    if not others:
        return LOOPBACK
    known = [seat.chosen or seat.routed for seat in others]
    targets = [*filter(None, known), *(address for seat in others for address in seat.addresses)]
    address = own.chosen or own.routed or _first_route(targets, own.addresses)
    if not address or membership.is_loopback(address):
        raise BadInput(
            f"Rank {rank} on {own.hostname} has no IPv4 address that the other hosts can reach. "
            "Set GLOO_SOCKET_IFNAME to the card that joins the hosts."
        )
    return address


def _addresses_of(store: dist.Store) -> list[str]:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return membership.resolved(store.host) if isinstance(store, dist.TCPStore) else []


def _first_route(targets: Sequence[str], own_addresses: Sequence[str]) -> str | None:
    """Return this host's address on its route to the first of the targets that is another host's."""
    for target in targets:
        if target not in own_addresses and not membership.is_loopback(target):
            with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((target, 1))  # which only looks the route up, and sends nothing
                return str(probe.getsockname()[0])
    return None


def call_roll(
    store: dist.Store, rank: int, ranks: int, own: Seat, timeout: timedelta
) -> tuple[list[Seat], int]:
    """Return every rank's seat, and how many roll calls the store has seen before this one.

    torchrun's store outlives a process group, and even the ranks when it restarts them. So rank 0 gives each
    roll call a new number, under which the others answer.
    """
    store = dist.PrefixStore("lockstep/roll", store)
    answer = msgspec.json.encode(own).decode()
    number = _answer(store, rank, answer, timeout) if rank else _call(store, ranks, answer, timeout)
    seats = msgspec.json.decode(store.get(f"{number}/all"), type=list[Seat])
    return seats, number - 1


def _call(store: dist.Store, ranks: int, answer: str, timeout: timedelta) -> int:
    number = store.add("calls", 1)
    keys = [f"{number}/{rank}" for rank in range(ranks)]
    store.set(keys[0], answer)
    for _ in _attempts(timeout):
        if store.check(keys):
            store.set(f"{number}/all", f"[{','.join(store.get(key).decode() for key in keys)}]")
            return number
    absent = [f"rank {rank}" for rank, key in enumerate(keys) if not store.check([key])]
    raise _too_late(listed(absent or ["a rank"]), timeout)


def _answer(store: dist.Store, rank: int, answer: str, timeout: timedelta) -> int:
    answered = None
    for _ in _attempts(timeout):
        if answered and store.check([f"{answered}/all"]):
            return answered
        number = store.add("calls", 0)
        if number and not store.check([f"{number}/{rank}"]):
            store.set(f"{number}/{rank}", answer)
            answered = number
    raise _too_late("some rank" if answered else "rank 0", timeout)


def open_store(member: Membership, timeout: timedelta) -> dist.Store:
    """Return a store that all of a launcher's ranks share.

    Slurm and mpirun give no port, so rank 0 takes the first free one of a few that the job's id gives, and
    there tells whoever connects the job's id and the store's port. The others try each, and so pass over
    another job's. torch's own client would join that job, or wait for ever on a port where nothing answers.
    """
    if member.launcher == "torchrun":
        store: dist.Store = next(dist.rendezvous("env://", timeout=timeout))[0]
        return store
    host = LOOPBACK if member.on_one_node else member.lead_host
    if member.index == 0:
        return _serve_store(member, timeout)
    for _ in _attempts(timeout):
        for port in member.ports:
            job, _, store_port = _greeting(host, port).rpartition(" ")
            if job == f"lockstep {member.job}":
                store = dist.TCPStore(host, int(store_port), timeout=timeout)
                store.add("arrived", 1)
                return store
    raise RunFailure(
        f"Rank 0 was not reached at {host}:{member.ports[0]} within {timeout.total_seconds():g} seconds. "
        "See that it calls parallelize too, and that this host can reach that address."
    )


def _serve_store(member: Membership, timeout: timedelta) -> dist.Store:
    address = LOOPBACK if member.on_one_node else ""
    listener = socket.create_server((address, 0), backlog=member.members)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    with membership.listen(address, member.ports) as greeter:
        greeter.setblocking(False)
        for _ in _attempts(timeout):
            with suppress(OSError):  # until nobody is waiting
                while True:
                    with greeter.accept()[0] as connection:
                        connection.sendall(f"lockstep {member.job} {port}\n".encode())
            if store.add("arrived", 0) == member.members - 1:
                return store
    raise _too_late("some rank", timeout)


def _greeting(host: str, port: int) -> str:
    """Return the first line that is said on a port, or nothing."""
    with suppress(OSError), socket.socket() as connection:
        connection.settimeout(_SECONDS_TO_GREET)
        connection.connect((host, port))
        with connection.makefile(errors="replace") as lines:
            return lines.readline(1024)
    return ""


def _attempts(timeout: timedelta) -> Iterator[None]:
    """Yield until the time is up, with growing pauses in between."""
    seconds = timeout.total_seconds()
    deadline = Deadline(seconds, longest_gap=seconds / 4)  # an attempt may block
    pause = 0.001
    while not deadline.has_passed():
        yield
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _too_late(who: str, timeout: timedelta) -> RunFailure:
    return RunFailure(
        f"After {timeout.total_seconds():g} seconds, {who} had not come. Every rank must call parallelize."
    )
