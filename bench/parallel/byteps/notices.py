"""What a script's ranks and their keepers tell each other, as lines of JSON. It imports no torch."""

import socket
from contextlib import suppress

import msgspec

from bench.parallel.services import Service

# A host that has lost its power or its link closes no connection. The kernel gives up on it after this long.
SECONDS_OF_SILENCE = 30
_SECONDS_BETWEEN_PROBES = 5


class Premises(msgspec.Struct):
    """What a keeper has taken for its node, and tells the rank that started it."""

    scratch: str
    port: int  # on which it listens, if it is the first node's
    scheduler_port: int


class Duties(msgspec.Struct):
    """What that rank answers, once all ranks have connected to the first node's keeper."""

    name: str
    services: list[Service]
    shared_memory: str  # a pattern for the files that may be left in /dev/shm
    ranks: int
    first_keeper: tuple[str, int] | None  # None if it is the first


class Arrival(msgspec.Struct, tag=True):
    """The first notice on a connection, from a rank or from another node's keeper."""

    name: str
    is_rank: bool


class Tally(msgspec.Struct, tag=True):
    """A rank has finished this many operations, and has none under way."""

    finished: int


class Cutoff(msgspec.Struct, tag=True):
    """Only the job's first so many operations can still finish. After a failure that is none."""

    operations: int
    reason: str  # the words that follow "The exchange failed:"


Notice = Arrival | Tally | Cutoff


class NoticeLine:
    """One end of a connection to the first node's keeper."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._unread = b""
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {
            socket.TCP_NODELAY: 1,
            socket.TCP_KEEPIDLE: _SECONDS_BETWEEN_PROBES,
            socket.TCP_KEEPINTVL: _SECONDS_BETWEEN_PROBES,
            socket.TCP_USER_TIMEOUT: 1000 * SECONDS_OF_SILENCE,
        }.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, notice: Notice) -> None:
        """Send a notice if the other end is still there. If it is not, `receive` will say so."""
        with suppress(OSError):
            # The script may have given SIGPIPE its default, which would end it.
            self.connection.sendall(msgspec.json.encode(notice) + b"\n", socket.MSG_NOSIGNAL)

    def receive(self) -> list[Notice] | None:
        """Wait for some bytes, and return the notices that they complete, or None at the line's end."""
        try:
            received = self.connection.recv(65536)
            *lines, self._unread = (self._unread + received).split(b"\n")
            return [msgspec.json.decode(line, type=Notice) for line in lines] if received else None
        except (OSError, msgspec.DecodeError):
            return None

    def hang_up(self) -> None:
        """End the connection, also for a thread that is waiting on it."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


def connect(address: tuple[str, int], arrival: Arrival) -> NoticeLine:
    connection = socket.create_connection(address, SECONDS_OF_SILENCE)
    connection.settimeout(None)
    line = NoticeLine(connection)
    line.send(arrival)
    return line
