"""Keeps a check's own code apart from the script's, in the process that runs them both."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch
from torch.utils.data import get_worker_info

from bench.errors import format_error
from bench.probe.hooks import Unwatchable
from bench.probe.mailbox import GAVE_UP, RELAUNCH, Mailbox
from bench.probe.private.tensors import plain_operations

T = TypeVar("T")


class _Pause(threading.local):
    """Whether this thread is in our own code. Autograd's threads and a loader's run beside the main one."""

    is_paused = False


class Guard:
    """Tells the script's events from those of our own code, and our errors from the script's."""

    def __init__(self, mailbox: Mailbox, name: str) -> None:
        self.mailbox = mailbox
        self.name = name  # of the process, in the mailbox
        self._is_listening = True
        self._pause = _Pause()

    @property
    def is_on(self) -> bool:
        """Whether an event is the script's, and not of our own code or a loader's worker."""
        return self._is_listening and not self._pause.is_paused and get_worker_info() is None

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """Take no event of this thread for the script's."""
        was_paused = self._pause.is_paused
        self._pause.is_paused = is_paused
        try:
            yield
        finally:
            self._pause.is_paused = was_paused

    def guarded(self, action: Callable[..., T], *args: Any) -> T | Any:
        """Run our own code if the listener is on, so that an error in it does not pass for the script's."""
        if not self.is_on:
            return None
        with self.as_ours(), self.paused(), plain_operations(), torch.no_grad():
            return action(*args)

    @contextmanager
    def as_ours(self) -> Iterator[None]:
        """Give up at an error in the block, which therefore never reaches the script."""
        try:
            yield
        except Unwatchable as reason:
            self.give_up(str(reason))
        except Exception as error:
            traceback.print_exc()
            self.give_up(f"the check itself failed in {self.name}, with {format_error(error)}")

    def give_up(self, reason: str) -> NoReturn:
        self.mailbox.post(f"{GAVE_UP}.{self.name}", reason)
        self.halt()

    def relaunch(self, **strategy: bool | str) -> NoReturn:
        """Ask for a new launch, with these changes to its `LaunchStrategy`."""
        self.mailbox.post(RELAUNCH, strategy)
        self.halt()

    def halt(self) -> NoReturn:
        """Wait until the launcher ends the process. The others may still need its connections."""
        while True:
            threading.Event().wait()
