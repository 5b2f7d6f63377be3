"""Where the lead meets the job's members: who has joined, on which host, and at which address."""

import errno
import os
import socket
from collections.abc import Sequence
from multiprocessing.connection import wait

from bench.errors import BadInput, RunFailure, listed, plural
from bench.launch.cluster.addresses import LOOPBACK, is_loopback
from bench.launch.cluster.channel import Channel
from bench.launch.cluster.member import Follower, Member, mismatch
from bench.launch.cluster.membership import LEAD, Membership
from bench.launch.cluster.messages import MemberInfo, Welcome
from bench.system.clock import LONGEST_SLEEP, Deadline
from bench.system.progress import print_stderr

_SECONDS_BEFORE_NOTICE = 15


class Rendezvous:
    def __init__(self, membership: Membership, lead: MemberInfo, timeout: float, public: bool) -> None:
        self._listener = _listen("" if public else LOOPBACK, membership.ports)
        self._membership = membership
        self._timeout = timeout
        self._pending: list[Channel] = []  # connected, and yet to say who they are
        self.port: int = self._listener.getsockname()[1]
        self.members = [Member(lead)]

    @property
    def nodes(self) -> list[list[Member]]:
        """Each node's members. The lead's node is the first, and ranks are numbered in this order."""
        found: dict[str, list[Member]] = {}
        for member in sorted(self.members, key=lambda member: member.info.index or 0):
            if member.info.index is not None:
                found.setdefault(member.info.node, []).append(member)
        return list(found.values())

    @property
    def followers(self) -> list[Follower]:
        return [member for member in self.members if isinstance(member, Follower)]

    @property
    def servers(self) -> list[Member]:
        return [member for member in self.members if member.info.index is None]

    def wait_for_members(self, server_hosts: int) -> None:
        """Wait for every member and this many server hosts, and refuse any that does not fit."""
        deadline, notified = Deadline(self._timeout), False
        while missing := self._missing(server_hosts):
            if deadline.has_passed():
                raise RunFailure(
                    f"{missing} did not join within timeout={self._timeout:g} seconds. See that every host "
                    f"runs its command, and can reach port {self.port} of rank 0's."
                )
            if self._timeout - deadline.seconds_left() > _SECONDS_BEFORE_NOTICE and not notified:
                print_stderr(f"Waiting for {missing}")
                notified = True
            self._accept()
        self._name_members()
        for member in self.members:
            if reason := mismatch(member.info, self.members[0].info):
                raise BadInput(f"{member} {reason}")

    def addresses(self, hosts: Sequence[Member]) -> list[str]:
        """The card that the user chose, or else the one whose route really reached the lead.

        Never what a host's name resolves to, which is often 127.0.1.1, nor its first card.
        """
        outside = next((m.lead_address for m in self.members if not is_loopback(m.source_address)), LOOPBACK)
        routed = [outside if is_loopback(host.source_address) else host.source_address for host in hosts]
        found = [host.info.address or address for host, address in zip(hosts, routed, strict=True)]
        for host, address in zip(hosts, found, strict=True):
            if len({route for route, other in zip(routed, found, strict=True) if other == address}) > 1:
                raise BadInput(
                    f"The chosen interface has the address {address} on {host.name} and on another host, as "
                    "loopback or a container bridge does. Name the card that joins the hosts, or none."
                )
        return found

    def _missing(self, server_hosts: int) -> str:
        absent = sorted(set(range(self._membership.members)) - {m.info.index for m in self.members})
        kind = "container" if self._membership.is_container else "rank"
        parts = []
        if absent:
            parts.append(f"{kind}s {listed(absent)}" if len(absent) > 1 else f"{kind} {absent[0]}")
        if server_hosts > len(self.servers):
            parts.append(plural(server_hosts - len(self.servers), "server host"))
        return " and ".join(parts)

    def _accept(self) -> None:
        if self._listener in wait([self._listener, *(c.connection for c in self._pending)], LONGEST_SLEEP):
            self._pending.append(channel := Channel(self._listener.accept()[0], self._timeout))
            channel.send(Welcome(self._membership.job, self._timeout))
        for channel in list(self._pending):
            if (message := channel.receive()) or channel.lost:
                self._pending.remove(channel)
                if isinstance(message, MemberInfo):
                    self._register(message, channel)
                else:  # a port scan, or a member of another job
                    channel.close()

    def _register(self, info: MemberInfo, channel: Channel) -> None:
        try:
            ends = channel.connection.getpeername()[0], channel.connection.getsockname()[0]
        except OSError:  # it has gone already
            channel.close()
            return
        self.members.append(Follower(info, *ends, channel=channel))
        channel.start_heartbeat(self._timeout)
        if info.index is not None and [m.info.index for m in self.members].count(info.index) > 1:
            raise BadInput(f"Two processes joined as rank {info.index}. Give each node its own node rank.")

    def _name_members(self) -> None:
        ranks = ((node, member) for node, members in enumerate(self.nodes) for member in members)
        for rank, (node, member) in enumerate(ranks):
            member.name = f"node{node}" if self._membership.is_container else f"rank{rank} on node{node}"
        for number, member in enumerate(self.servers):
            member.name = f"server host {number}"

    def close(self) -> None:
        for channel in (*self._pending, *(follower.channel for follower in self.followers)):
            channel.close()
        self._listener.close()


def _listen(address: str, ports: Sequence[int]) -> socket.socket:
    """On the first port that is free."""
    try:
        return socket.create_server((address, ports[0]), backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and len(ports) > 1:
            return _listen(address, ports[1:])
        raise BadInput(
            f"Rank 0 cannot listen on port {ports[0]}: {os.strerror(error.errno or 0)}. "
            f"Set {LEAD}=HOST:PORT on every host, with a port that is free."
        ) from error
