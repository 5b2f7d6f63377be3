"""A connection between two launchers: lines of JSON, and a heartbeat that shows each is alive."""

import json
import socket
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, Union

import msgspec

from bench.launch.cluster.messages import Message
from bench.system.clock import LONGEST_SLEEP, Deadline

_ANY_MESSAGE: Any = Union[*Message.__subclasses__()]
_LONGEST_LINE = 2**24


class Channel:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self.connection = connection
        self.timeout = timeout
        self.lost: str | None = None  # how the other end went, once it has
        self._inbox: deque[Message] = deque()
        self._partial = b""
        self._silence = Deadline(timeout)
        self._sending = threading.Lock()
        self._closed = threading.Event()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(LONGEST_SLEEP)

    def start_heartbeat(self, timeout: float) -> None:
        """From a thread, so that a launcher that builds or downloads is not taken for frozen.

        It holds no lock but its own, and so does not stand in the way of forking.
        """

        def beat() -> None:
            while not self._closed.wait(min(1.0, timeout / 4)):
                self._write(b"\n")

        self.timeout, self._silence = timeout, Deadline(timeout)
        threading.Thread(target=beat, daemon=True).start()

    def send(self, message: Message) -> None:
        """It never fails: a loss shows when receiving."""
        # Not msgspec's encoder, which turns infinity into null and refuses a path that is not UTF-8.
        self._write(json.dumps(msgspec.to_builtins(message)).encode() + b"\n")

    def receive(self, deadline: Deadline | None = None) -> Message | None:
        """Without a deadline, only what has come already."""
        deadline = deadline or Deadline(0)
        while not self._inbox and not self.lost:
            if wait([self.connection], min(deadline.seconds_left(), LONGEST_SLEEP)):
                self._read()
            elif self._silence.has_passed():
                self.lost = f"was silent for timeout={self.timeout:g} seconds: it froze, or its link is down"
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
            deadline = Deadline(self.timeout)  # sendall's own would run on while the job is suspended
            while content and not self.lost and not deadline.has_passed():
                with suppress(TimeoutError):
                    content = content[self.connection.send(content) :]

    def _read(self) -> None:
        try:
            content = self.connection.recv(2**20)
        except OSError:
            content = b""
        if not content:
            self.lost = "died, or its host did"
            return
        self._silence = Deadline(self.timeout)
        *lines, self._partial = (self._partial + content).split(b"\n")
        try:
            self._inbox += [msgspec.convert(json.loads(line), _ANY_MESSAGE) for line in lines if line]
        except (ValueError, RecursionError, msgspec.ValidationError):
            self.lost = "is not Lockstep"
        if len(self._partial) > _LONGEST_LINE:
            self.lost = "is not Lockstep"
