"""The lead's view of a job's members: who has joined and from where, and how their processes are doing."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from bench.config.fields import differences
from bench.errors import BadInput, RunFailure, as_typed, listed, plural
from bench.launch.cluster import protocol
from bench.launch.cluster.protocol import Channel, Inspect, MemberInfo, Stop
from bench.launch.log import log_files
from bench.launch.processes import ProcessStatus
from bench.launch.supervision import RemoteStatuses, blame_exit
from bench.system.console import print_stderr
from bench.system.membership import Membership, is_loopback, listen
from bench.system.processes import LONGEST_SLEEP, LOOPBACK, Deadline
from bench.system.signals import stop_signals_deferred

_INTERRUPTED = "was interrupted"
_POLL_SECONDS = 0.01
_SECONDS_TO_HEAR_OF_A_DEATH, _SECONDS_TO_ANSWER, _SECONDS_TO_STOP = 0.1, 1, 5
_SECONDS_BEFORE_NOTICE = 15


@dataclass(eq=False)
class Member:
    """One launcher of the job. The lead itself is a plain member."""

    info: MemberInfo
    # The two ends of its connection to the lead.
    source_address: str = LOOPBACK
    lead_address: str = LOOPBACK
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.info.hostname})"


@dataclass(eq=False, kw_only=True)
class Follower(Member):
    """A member that the lead reaches through a channel."""

    channel: Channel


class Rendezvous:
    """The lead's listening socket, and the members that have joined through it.

    Unless it is `public`, it listens on loopback only.
    """

    def __init__(self, membership: Membership, lead: MemberInfo, timeout: float, public: bool) -> None:
        self._listener = listen("" if public else LOOPBACK, membership.ports)
        self._membership = membership
        self._timeout = timeout
        self._pending: dict[Channel, str] = {}  # the addresses of those that have yet to say who they are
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
        return followers_among(self.members)

    @property
    def servers(self) -> list[Member]:
        return [member for member in self.members if member.info.index is None]

    def wait_for_members(self, server_hosts: int) -> None:
        """Wait for every member and this many server hosts, and refuse any that does not fit."""
        deadline = Deadline(self._timeout)
        has_notified = False
        while missing := self._missing(server_hosts):
            if deadline.has_passed():
                raise RunFailure(
                    f"{missing} did not join within timeout={self._timeout:g} seconds. See that every host "
                    f"runs its command, and can reach port {self.port} of rank 0's."
                )
            if self._timeout - deadline.seconds_left() > _SECONDS_BEFORE_NOTICE and not has_notified:
                print_stderr(f"Waiting for {missing}")
                has_notified = True
            self._accept()
        ranks = ((node, member) for node, members in enumerate(self.nodes) for member in members)
        for rank, (node, member) in enumerate(ranks):
            member.name = f"node{node}" if self._membership.is_container else f"rank{rank} on node{node}"
        for number, member in enumerate(self.servers):
            member.name = f"server host {number}"
        for member in self.members:
            reason = _mismatch(member.info, self.members[0].info)
            if reason:
                raise BadInput(f"{member} {reason}")

    def addresses(self, hosts: Sequence[Member]) -> list[str]:
        """Return the address of each host's chosen card, or else of the one whose route reached the lead.

        It is never what a host's name resolves to, which is often 127.0.1.1, nor its first card's.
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

    def close(self) -> None:
        for channel in (*self._pending, *(follower.channel for follower in self.followers)):
            channel.close()
        self._listener.close()

    def _missing(self, server_hosts: int) -> str:
        """Return who has yet to join, in words, or nothing."""
        absent = sorted(set(range(self._membership.members)) - {m.info.index for m in self.members})
        kind = "container" if self._membership.is_container else "rank"
        parts = []
        if absent:
            parts.append(f"{kind}s {listed(absent)}" if len(absent) > 1 else f"{kind} {absent[0]}")
        if server_hosts > len(self.servers):
            parts.append(plural(server_hosts - len(self.servers), "server host"))
        return " and ".join(parts)

    def _accept(self) -> None:
        """Wait a moment, welcome any new connection, and register those that have said who they are."""
        if self._listener in wait([self._listener, *(c.connection for c in self._pending)], LONGEST_SLEEP):
            connection, (address, _) = self._listener.accept()
            channel = Channel(connection, self._timeout)
            self._pending[channel] = address
            channel.send(protocol.Welcome(self._membership.job, self._timeout))
        for channel in list(self._pending):
            info = channel.receive()
            if isinstance(info, MemberInfo):
                ends = self._pending.pop(channel), channel.connection.getsockname()[0]
                self.members.append(Follower(info, *ends, channel=channel))
                channel.start_heartbeat(self._timeout)
                if info.index is not None and [m.info.index for m in self.members].count(info.index) > 1:
                    raise BadInput(
                        f"Two processes joined as rank {info.index}. Give each node its own node rank."
                    )
            elif info or channel.lost:  # a port scan, or a member of another job
                del self._pending[channel]
                channel.close()


class RemoteProcesses:
    """A run's processes on the followers, as their reports show them.

    A follower that is lost or silent counts as one more process, which has failed.
    """

    def __init__(self, starts: Mapping[Follower, protocol.Start], logs: Path) -> None:
        self._starts = starts
        self._logs = logs
        # Until its first report, a follower stands for a worker that is still running.
        self._statuses = {member: [ProcessStatus(member.name, 0, is_worker=True)] for member in starts}
        self._replies: dict[Follower, Inspect | Stop] = {}
        self._silent: list[Follower] = []

    @contextmanager
    def started(self) -> Iterator[RemoteStatuses]:
        """Have the followers start their processes, and stop them afterwards."""
        for member, start in self._starts.items():
            member.channel.send(start)
        try:
            yield self.statuses
        except KeyboardInterrupt:
            # When one of a node's launchers dies, torchrun interrupts the others.
            time.sleep(_SECONDS_TO_HEAR_OF_A_DEATH)
            dead = self._dead_launchers()
            if dead:
                raise blame_exit(dead, self._logs) from None
            raise
        finally:
            with stop_signals_deferred():
                # One that is silent by now has already been waited for.
                for member in self._ask(Stop(), _SECONDS_TO_ANSWER if self._silent else _SECONDS_TO_STOP):
                    member.channel.lost = "did not stop its processes"

    def statuses(self, detailed: bool) -> list[ProcessStatus]:
        """Return the latest statuses. If a follower was interrupted, interrupt this launcher too."""
        if not self._dead_launchers() and any(m.channel.lost == _INTERRUPTED for m in self._starts):
            raise KeyboardInterrupt
        self._silent = self._ask(Inspect(), _SECONDS_TO_ANSWER) if detailed else []
        dead = self._dead_launchers()
        silent = [_failure(member, "is silent: it froze, or its link is down") for member in self._silent]
        return [status for reported in self._statuses.values() for status in reported] + dead + silent

    def _dead_launchers(self) -> list[ProcessStatus]:
        self._read()
        reasons = {member: member.channel.lost for member in self._starts}
        return [_failure(member, how) for member, how in reasons.items() if how and how != _INTERRUPTED]

    def _ask(self, request: Inspect | Stop, timeout: float) -> list[Follower]:
        """Send a request to all. Return those that are not lost, and yet did not answer in time."""
        deadline = Deadline(timeout)
        self._replies = {}
        for member in self._starts:
            member.channel.send(request)
        while True:
            self._read()
            waiting = [m for m in self._starts if not m.channel.lost and self._replies.get(m) != request]
            if not waiting or deadline.has_passed():
                return waiting
            time.sleep(_POLL_SECONDS)

    def _read(self) -> None:
        for member in self._starts:
            while message := member.channel.receive():
                if isinstance(message, protocol.Interrupted):
                    member.channel.lost = _INTERRUPTED
                elif isinstance(message, protocol.Output) and re.fullmatch(r"\w+", message.process):
                    log_files(self._logs)(message.process, message.content)  # a name that stays in the folder
                elif isinstance(message, protocol.Report):
                    if message.reply_to:
                        self._replies[member] = message.reply_to
                    # A later routine report would lose the details.
                    if isinstance(message.reply_to, Inspect) or member not in self._replies:
                        self._statuses[member] = message.statuses


def followers_among(members: Sequence[Member]) -> list[Follower]:
    """Return each member once, without the lead."""
    return [member for member in dict.fromkeys(members) if isinstance(member, Follower)]


def _failure(member: Follower, how: str) -> ProcessStatus:
    return ProcessStatus(member.name, 0, is_worker=True, exitcode=1, error=f"its launcher {how}")


def _mismatch(member: MemberInfo, lead: MemberInfo) -> str | None:
    """Return why a member cannot be in the lead's job, as the words that follow its name."""
    if member.error:
        return f"cannot take part: {member.error}"
    for name, expected in lead.versions.items():
        version = member.versions.get(name)
        if version != expected:
            return f"has {name} {version}, and rank 0 has {expected}. Install the same on every host."
    if member.index is None:  # a server takes its settings from the lead
        return None
    fix = "Give every node the same command."
    if member.members != lead.members:
        return f"counts {member.members} members, and rank 0 counts {lead.members}. {fix}"
    if member.settings.keys() != lead.settings.keys():
        return "has other keys than rank 0. Install the same Lockstep on every host."
    for key, (value, expected) in differences(member.settings, lead.settings).items():
        return f"has {key}={as_typed(value)}, and rank 0 has {key}={as_typed(expected)}. {fix}"
    return None if member.sweep_digest == lead.sweep_digest else f"was given another sweep than rank 0. {fix}"
