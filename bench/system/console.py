"""What a command tells its user: messages and progress on standard error, and errors as an exit status.

Printing must never fail a run, so `unfailing_streams` guards both streams against `| head`, a hang-up and a
full disk.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, Protocol, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from bench.errors import BadInput, Exit, RunFailure, format_error

_SECONDS_BETWEEN_LINES = 30


def print_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_and_report(command: Callable[[], Exit]) -> tuple[Exit, str | None]:
    """Run a command, and print any error that it raises. Return the exit status and that error."""
    try:
        status = command()
        sys.stdout.flush()
        return status, None
    except KeyboardInterrupt:
        print_stderr("Interrupted.")
        return Exit.FAILED, "It was interrupted."
    except (BadInput, RunFailure, OSError, MemoryError) as error:
        print_stderr(f"error: {format_error(error)}")
        return Exit.BAD_INPUT if isinstance(error, BadInput) else Exit.FAILED, format_error(error)


class Advance(Protocol):
    """A function that shows how much of some work is done."""

    def __call__(self, done: int, total: int, detail: str = "") -> None: ...


@contextmanager
def progress(title: str) -> Iterator[Advance]:
    """Show progress as a bar on a terminal, and as plain lines in a log."""
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield _progress_lines(title)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    # It must have no refresh thread, since workers are forked from this process.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(title, total=None, detail="")
        yield lambda done, total, detail="": bar.update(
            task, completed=done, total=total, detail=detail, refresh=True
        )


def _progress_lines(title: str) -> Advance:
    """Print a line for each tenth of the work, and more often when that takes long."""
    printed_tenth = 0
    printed_at = time.monotonic()

    def advance(done: int, total: int, detail: str = "") -> None:
        nonlocal printed_tenth, printed_at
        tenth = 10 * done // total
        if tenth > printed_tenth or time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES:
            printed_tenth = tenth
            printed_at = time.monotonic()
            print_stderr(f"{title}: {done}/{total}  {detail}".rstrip())

    return advance


class UnfailingStream:
    """A text stream that keeps its first error in `error`, and from then on discards what is written."""

    def __init__(self, stream: TextIO) -> None:
        self.error: OSError | None = None
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            self.error = error
            discard_output(self._stream.fileno())


def discard_output(descriptor: int) -> None:
    """Point a descriptor at /dev/null. That also silences C code, children and Python's last flush."""
    with open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), descriptor)


@contextmanager
def unfailing_streams() -> Iterator[UnfailingStream]:
    """Replace standard output and error by streams that cannot raise, and yield the first."""
    # After `>&-`, the next file to be opened would take that descriptor, and with it what is printed.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    with os.fdopen(null, "w", errors="replace") as nowhere:
        output = UnfailingStream(sys.stdout or nowhere)
        with redirect_stdout(output), redirect_stderr(UnfailingStream(sys.stderr or nowhere)):
            yield output
