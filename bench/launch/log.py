"""A process's log. Its output passes through the launcher, which masks secrets and limits the size."""

import fcntl
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bench.records.privacy import mask_secrets

# A log has this much of the output's start, and of its end.
FIRST_BYTES, LAST_BYTES = 4 * 2**20, 2**18
_PIPE_BYTES = 2**18
_BYTES_OF_ENDING = 2**16
_BYTES_OF_A_KEY = 2**13

# Takes a process's name, and the next bytes of its log.
LogWriter = Callable[[str, bytes], None]


def log_files(folder: Path) -> LogWriter:
    """Return the writer that keeps each process's log in `folder`, under the process's name."""

    def append(name: str, content: bytes) -> None:
        # A full disk shows when the record is written, which says so.
        with suppress(OSError), (folder / f"{name}.log").open("ab") as file:
            file.write(content)

    return append


class Log:
    """A pipe for one process's output, which is masked, cut to size and handed to `append`.

    The process writes to `inlet`. The launcher calls `read` often, and `close` once it has ended.
    Only whole lines are masked and written, since a secret may arrive in two pieces.
    """

    def __init__(self, append: Callable[[bytes], None]) -> None:
        self._append = append
        append(b"")  # so that a silent process has a log too
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        with suppress(OSError):  # a user's pipes have a limit, and the usual size will do
            fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.outlet = os.fdopen(reader, "rb", buffering=0)
        self.inlet = os.fdopen(writer, "wb", buffering=0)
        self._received = self._written = 0
        self._waiting = bytearray()  # of the first bytes, those whose line has not ended
        self._last = bytearray()

    def read(self) -> None:
        """Take what the pipe holds, without waiting."""
        content = None if self.outlet.closed else self.outlet.read(_PIPE_BYTES)
        if content is None:
            return
        if not content:
            self._finish()
            return
        first = content[: max(0, FIRST_BYTES - self._received)]
        self._received += len(content)
        self._last += content
        del self._last[:-LAST_BYTES]
        self._waiting += first
        if b"\n" in first or b"\r" in first:
            whole = _length_of_whole_lines(self._waiting)
            self._write(self._waiting[:whole])
            self._written += whole
            del self._waiting[:whole]

    def ending(self) -> str:
        """Return the last lines so far, masked."""
        self.read()
        last = self._last[-_BYTES_OF_ENDING:]
        last = _from_a_whole_line(last) if self._received > len(last) else last
        return mask_secrets(last.decode(errors="replace"))

    def close(self) -> None:
        self.read()
        if not self.outlet.closed:
            self._finish()

    def _finish(self) -> None:
        """Write the end of the output, and how much is left out before it."""
        self.outlet.close()
        if self._received <= FIRST_BYTES + LAST_BYTES:
            beyond = max(0, self._received - FIRST_BYTES)
            self._write(self._waiting + self._last[len(self._last) - beyond :])
        else:
            last = _from_a_whole_line(self._last)
            left_out = self._received - self._written - len(last)
            self._write(f"[{left_out:,} bytes of output are left out here]\n".encode() + last)

    def _write(self, lines: bytes | bytearray) -> None:
        masked = mask_secrets(lines.decode(errors="surrogateescape"))
        self._append(masked.encode(errors="surrogateescape"))


def _length_of_whole_lines(content: bytearray) -> int:
    """Return how much can be masked now. A private key has several lines, so it waits for its last."""
    key = content.rfind(b"-----BEGIN ", -_BYTES_OF_A_KEY)
    end = key if key >= 0 and b"-----END " not in content[key:] else len(content)
    return max(content.rfind(b"\n", 0, end), content.rfind(b"\r", 0, end)) + 1


def _from_a_whole_line(content: bytearray) -> bytearray:
    """Drop the line that was cut, in which the rest of a secret could not be recognised."""
    end = re.search(rb"[\r\n]", content)
    return content[end.end() :] if end else bytearray()
