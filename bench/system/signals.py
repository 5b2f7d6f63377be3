"""The signals that stop a command. This imports next to nothing, since a command needs it first of all."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_last_words: list[Callable[[], None]] = []


@contextmanager
def stop_signals_deferred() -> Iterator[None]:
    """Put the stop signals off until the block is done."""
    pending: list[int] = []
    try:
        # A mask would not do: it holds for one thread, and the signal would reach one of numpy's.
        with _handled_by(lambda number, _: pending.append(number)):
            yield
    finally:
        if pending:
            signal.raise_signal(pending[0])


@contextmanager
def importing() -> Iterator[None]:
    """Have a stop signal end the process at once during slow imports.

    An exception that is raised while an extension module loads would be lost, or crash it.
    """

    def stop(number: int, frame: FrameType | None) -> None:
        with suppress(OSError):
            os.write(2, b"Interrupted.\n")
        for say in _last_words:
            say()
        os._exit(1)

    with _handled_by(stop):
        yield


@contextmanager
def last_words(say: Callable[[], None]) -> Iterator[None]:
    """Within the block, have `importing` call this before it ends the process."""
    _last_words.append(say)
    try:
        yield
    finally:
        _last_words.pop()


def ignore_stop_signals() -> None:
    """Keep an exit status that is already known, though torchrun and compose end all when one exits."""
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    handled = [stop for stop in STOP_SIGNALS if signal.getsignal(stop) != signal.SIG_IGN]  # nohup ignores one
    previous = {stop: signal.signal(stop, handler) for stop in handled}
    try:
        yield
    finally:
        for stop, before in previous.items():
            signal.signal(stop, before)
