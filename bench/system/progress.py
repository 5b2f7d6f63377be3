"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 30


class Advance(Protocol):
    def __call__(self, done: int, total: int, detail: str = "") -> None: ...


def print_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str) -> Iterator[Advance]:
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield _Lines(title)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    # No refresh thread: workers are forked from this process.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(title, total=None, detail="")
        yield lambda done, total, detail="": bar.update(
            task, completed=done, total=total, detail=detail, refresh=True
        )


class _Lines:
    """A line for each tenth of the work, and more often when that takes long."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._tenth = 0
        self._printed_at = time.monotonic()

    def __call__(self, done: int, total: int, detail: str = "") -> None:
        tenth, now = 10 * done // total, time.monotonic()
        if tenth > self._tenth or now - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._tenth, self._printed_at = tenth, now
            print_stderr(f"{self._title}: {done}/{total}  {detail}".rstrip())
