"""The messages between a job's launchers, and the channel that carries them as lines of JSON.

What arrives is checked against these types, and never unpickled. torch's `TCPStore` would not do here: its
timeout does not cover a server that is stopped or silent, so neither a frozen lead nor a taken port could be
reported.
"""

import json
import socket
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, Union

import msgspec

from bench.config.fields import Fields
from bench.launch.placement import Machine
from bench.launch.processes import ProcessStatus
from bench.records.timeline import Timeline
from bench.system.processes import LONGEST_SLEEP, Deadline

_LONGEST_LINE = 2**24


class Message(msgspec.Struct, tag=True):
    """A message's kind is the name of its class."""


class Welcome(Message):
    """The lead's first message on a connection. The reply is `MemberInfo`."""

    job: str
    timeout: float


class MemberInfo(Message):
    """Who a member is, with all that must be the same on every member."""

    index: int | None  # None for a server host
    members: int
    node: str
    hostname: str
    machine: Machine
    scratch: str
    versions: dict[str, str]
    settings: Fields  # of the first run
    sweep_digest: str  # of every run's settings
    address: str | None  # of the card that the user chose
    error: str | None  # why it cannot take part


class Assignment(msgspec.Struct):
    """A run, and the ranks of it that one member starts."""

    config: Fields
    launcher: str
    machines: list[Machine]
    gpus: tuple[str, ...]
    timeline: Timeline | None
    first_step: int
    ranks: list[int]
    tests_network: bool


class Prepare(Message):
    """Asks a follower to load a run's data and try its model."""

    run: Assignment


class BuildBackend(Message):
    """Asks a follower to build what the backend needs."""

    run: Assignment


class Reply(Message):
    """Answers `BuildBackend` or, with the follower's data, `Prepare`."""

    data_sha256: str = ""
    samples: int = 0
    script_sha256: str | None = None
    error: str | None = None


class Start(Message):
    """Tells a follower to start its processes. It sends `Report` and `Output` until it gets `Stop`."""

    run: Assignment
    host: int
    starts_services: bool
    # The rest is as in `Deployment`.
    addresses: tuple[str, ...]
    host_names: list[str]
    worker_hosts: tuple[int, ...]
    server_hosts: tuple[int, ...]
    free_port: int
    store_port: int
    node_scratch: str


class Inspect(Message):
    """Asks for a `Report` with detailed statuses."""


class Stop(Message):
    """Tells a follower to kill its processes. The reply is an empty `Report`."""


class Report(Message):
    """The statuses of a follower's processes. It comes unasked whenever they change."""

    statuses: list[ProcessStatus]
    reply_to: Inspect | Stop | None = None


class Output(Message):
    """The next piece of a process's log."""

    process: str
    content: bytes


class Interrupted(Message):
    """A follower's last message after Ctrl-C or SIGTERM."""


class End(Message):
    """The lead's last message, with the status with which every member exits."""

    status: int
    error: str | None


_ANY_MESSAGE: Any = Union[*Message.__subclasses__()]


class Channel:
    """A connection between two launchers. Empty lines are a heartbeat, which shows that each is alive."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self.connection = connection
        self.lost: str | None = None  # how the other end went, once it has
        self._timeout = timeout
        self._inbox: deque[Message] = deque()
        self._partial = b""
        self._silence = Deadline(timeout)
        self._sending = threading.Lock()
        self._closed = threading.Event()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(LONGEST_SLEEP)

    def start_heartbeat(self, timeout: float) -> None:
        """Beat from a thread, so that a launcher that builds or downloads is not taken for frozen.

        The thread holds no lock but its own, and so does not stand in the way of forking.
        """

        def beat() -> None:
            while not self._closed.wait(min(1.0, timeout / 4)):
                self._write(b"\n")

        self._timeout = timeout
        self._silence = Deadline(timeout)
        threading.Thread(target=beat, daemon=True).start()

    def send(self, message: Message) -> None:
        """Send a message. This never fails: a lost connection shows when receiving."""
        # Not msgspec's encoder, which turns infinity into null and refuses a path that is not UTF-8.
        self._write(json.dumps(msgspec.to_builtins(message)).encode() + b"\n")

    def receive(self, deadline: Deadline | None = None) -> Message | None:
        """Return the next message, or None if none has come by the deadline. Without one, do not wait."""
        deadline = deadline or Deadline(0)
        while not self._inbox and not self.lost:
            if wait([self.connection], min(deadline.seconds_left(), LONGEST_SLEEP)):
                self._read()
            elif self._silence.has_passed():
                self._give_up()
            elif deadline.has_passed():
                break
        return self._inbox.popleft() if self._inbox else None

    def close(self) -> None:
        self._closed.set()
        with self._sending, self.connection, suppress(OSError):
            # Closing with a heartbeat unread would reset the connection, and could lose the last message.
            self.connection.setblocking(False)
            self.connection.recv(_LONGEST_LINE)

    def _write(self, content: bytes) -> None:
        with self._sending, suppress(OSError):
            deadline = Deadline(self._timeout)  # sendall's own would run on while the job is suspended
            while content and not self.lost:
                with suppress(TimeoutError):
                    content = content[self.connection.send(content) :]
                if content and deadline.has_passed():
                    self._give_up()

    def _give_up(self) -> None:
        self.lost = f"was silent for timeout={self._timeout:g} seconds: it froze, or its link is down"

    def _read(self) -> None:
        try:
            content = self.connection.recv(2**20)
        except OSError:
            content = b""
        if not content:
            self.lost = "died, or its host did"
            return
        self._silence = Deadline(self._timeout)
        *lines, self._partial = (self._partial + content).split(b"\n")
        try:
            self._inbox += [msgspec.convert(json.loads(line), _ANY_MESSAGE) for line in lines if line]
        except (ValueError, RecursionError, msgspec.ValidationError):
            self.lost = "is not Lockstep"
        if len(self._partial) > _LONGEST_LINE:
            self.lost = "is not Lockstep"
