"""Ctrl-C and its kin. It imports next to nothing, since the first moments of a command need it."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stop_signals_deferred() -> Iterator[None]:
    """Put them off until the block is done."""
    pending: list[int] = []
    try:
        # Handlers, not a mask: a mask holds for one thread, and the signal would reach one of numpy's.
        with _handled_by(lambda number, _: pending.append(number)):
            yield
    finally:
        if pending:
            signal.raise_signal(pending[0])


@contextmanager
def importing() -> Iterator[None]:
    """They end the process at once. Raised inside an extension module, they would be lost, or crash it."""

    def stop(number: int, frame: FrameType | None) -> None:
        with suppress(OSError):
            os.write(2, b"Interrupted.\n")
        os._exit(1)

    with _handled_by(stop):
        yield


def ignore_stop_signals() -> None:
    """Once the status is known: torchrun and compose end the rest when one exits, which would change it."""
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
