"""Network cards and their IPv4 addresses."""

import ipaddress
import os
import socket
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from bench.errors import BadInput, RunFailure, not_one_of
from bench.launch.cluster.membership import NODES, Membership
from bench.system.clock import Deadline

LOOPBACK = "127.0.0.1"


def cards() -> dict[str, list[str]]:
    """Those that have an address, each with its addresses."""
    every = psutil.net_if_addrs().items()
    found = {name: [a.address for a in entries if a.family == socket.AF_INET] for name, entries in every}
    return {name: addresses for name, addresses in found.items() if addresses}


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def chosen_address(interface: str | None) -> str | None:
    """That of the card which the user named, to Lockstep or else to gloo."""
    name = interface or os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if name and name not in cards():
        raise not_one_of("interface" if interface else "GLOO_SOCKET_IFNAME", name, cards())
    return cards()[name][0] if name else None


def card_of(address: str) -> str:
    for name, addresses in cards().items():
        if address in addresses:
            return name.partition(":")[0]
    raise BadInput(f"The other hosts know this one as {address}, which none of its cards has. Set interface.")


def resolved(name: str) -> list[str]:
    with suppress(OSError):
        return sorted(set(socket.gethostbyname_ex(name)[2]), key=ipaddress.ip_address)
    return []


def discover_containers(membership: Membership, timeout: float) -> Membership:
    """Replicas have no numbers, but their service's name gives all their addresses. The lowest leads."""
    deadline = Deadline(timeout, longest_gap=timeout / 4)  # a look-up blocks
    while len(found := resolved(membership.lead_host)) != membership.members:
        if deadline.has_passed() or len(found) > membership.members:
            raise RunFailure(
                f"The name {membership.lead_host} gives {len(found)} containers, where {NODES} is "
                f"{membership.members}. See that just that many start, or raise timeout."
            )
        time.sleep(0.2)
    local = {address for addresses in cards().values() for address in addresses}
    index = next((index for index, address in enumerate(found) if address in local), None)
    return replace(membership, index=index, node=str(index), lead_host=found[0])
