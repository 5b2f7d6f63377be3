"""Gives the launcher's input to every process of a script, from its start, in each launch."""

import ctypes
import fcntl
import os
import select
import stat
import struct
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CHUNK = 2**16
_SPLICE_WITHOUT_WAITING = 2


class StandardInput:
    """Keeps a copy of the launcher's input, and feeds it into a pipe for each process.

    It takes from the input only once the script reads, since a shell's loop may need it afterwards.
    A terminal counts as empty: the script's questions go to its log, where nobody sees them in time.
    """

    def __init__(self) -> None:
        mode = os.fstat(0).st_mode
        self._start = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._is_pipe = stat.S_ISFIFO(mode)
        self._has_ended = self._start is None and not (self._is_pipe or stat.S_ISSOCK(mode))
        self._content = bytearray()
        self._peeked = 0  # how much of that is still in the launcher's pipe
        self._sent: dict[int, int] = {}  # by the descriptor that leads to a process

    @contextmanager
    def pipe(self) -> Iterator[int]:
        """Give the descriptor from which one process can read it all."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._sent[writer] = 0
        try:
            yield reader
        finally:
            os.close(reader)
            if self._sent.pop(writer, None) is not None:
                os.close(writer)

    def feed(self) -> None:
        """Pass on what can be passed on without waiting. Call it often."""
        for writer, sent in list(self._sent.items()):
            if sent == len(self._content) and not self._has_ended and not _unread_bytes(writer):
                self._fetch()
            if sent < len(self._content):
                with suppress(BlockingIOError):
                    self._sent[writer] += os.write(writer, self._content[sent : sent + _CHUNK])
            elif self._has_ended:
                del self._sent[writer]
                os.close(writer)

    def _fetch(self) -> None:
        """Copy the input's next chunk, if it has one. The last chunk has been read, so take that from it."""
        if self._peeked:
            self._peeked -= len(os.read(0, self._peeked))
        if not select.select([0], [], [], 0)[0]:
            return
        if self._start is not None:
            chunk = os.pread(0, _CHUNK, self._start + len(self._content))
        elif self._is_pipe:
            chunk = _peek()
            self._peeked = len(chunk)
        else:
            chunk = os.read(0, _CHUNK)
        self._content += chunk
        self._has_ended = not chunk


def _peek() -> bytes:
    """Return what the input's pipe holds, and leave it there."""
    reader, writer = os.pipe()
    try:
        count = ctypes.CDLL(None).tee(0, writer, ctypes.c_size_t(_CHUNK), _SPLICE_WITHOUT_WAITING)
        return os.read(reader, count) if count > 0 else b""
    finally:
        os.close(reader)
        os.close(writer)


def _unread_bytes(pipe: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0])
