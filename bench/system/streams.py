"""Standard output and error that cannot fail a run: after `| head`, a hang-up, or on a full disk."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class Stream:
    """After its first error it discards all that is written."""

    def __init__(self, stream: TextIO) -> None:
        self.error: OSError | None = None
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_on_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_on_error():
            self._stream.flush()

    @contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error
            # By its descriptor, for C code, child processes and Python's last flush too.
            os.dup2(null := os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            os.close(null)


@contextmanager
def unfailing_streams() -> Iterator[Stream]:
    """Yields standard output."""
    # After `>&-`, the next file to be opened would take that descriptor, and with it what is printed.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    with os.fdopen(null, "w", errors="replace") as nowhere:
        output, errors = Stream(sys.stdout or nowhere), Stream(sys.stderr or nowhere)
        with redirect_stdout(output), redirect_stderr(errors):
            yield output
