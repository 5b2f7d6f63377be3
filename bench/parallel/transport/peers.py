"""Messages between two ranks of a gloo group.

They call the group's own methods. torch's functions would refuse a group after `destroy_process_group`,
while a script's last exchange may still be under way.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bench.errors import RunFailure
from bench.system.collectives import new_group
from bench.system.devices import pinned_like

T = TypeVar("T")
TAGS = 2**30  # those below are for the callers
_UNANSWERED_TAG = TAGS
_SECONDS_TO_WAKE = 1


@dataclass(eq=False)
class Transfer:
    """A message that is on its way. It must be given to `Peers.finish` once, and be kept until then."""

    work: dist.Work
    peer: int
    buffer: Tensor
    target: Tensor | None = None  # on a GPU, where the buffer's content belongs


class Peers:
    """New connections among these ranks, which are then known by their places. Every rank must make it.

    gloo sends a message only once its receiver has asked for it, and between two ranks it pairs the
    messages of one tag in order. It takes only host memory, so a GPU's tensors go through pinned copies.
    """

    def __init__(self, ranks: Sequence[int], timeout: timedelta) -> None:
        self.group = new_group("gloo", ranks, timeout)
        self._ranks = ranks
        self._awaited: set[Transfer] = set()

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Transfer:
        buffer = self.sendable(tensor)
        return Transfer(self._with(peer, self.group.send, [buffer], peer, tag), peer, buffer)

    def sendable(self, tensor: Tensor) -> Tensor:
        """Return the tensor or its pinned copy, which can then be sent to several peers."""
        return tensor if tensor.is_cpu else pinned_like(tensor).copy_(tensor)

    def receive(self, tensor: Tensor, peer: int, tag: int = 0) -> Transfer:
        buffer, target = (tensor, None) if tensor.is_cpu else (pinned_like(tensor), tensor)
        return Transfer(self._with(peer, self.group.recv, [buffer], peer, tag), peer, buffer, target)

    def finish(self, *messages: Transfer) -> None:
        """Wait until these messages have left or arrived."""
        for message in messages:
            self._awaited.add(message)
            self._with(message.peer, message.work.wait)
            self._awaited.remove(message)
            if message.target is not None:
                message.target.copy_(message.buffer, non_blocking=True)

    def check(self) -> None:
        """Raise if a thread waits for a peer whose connection has closed.

        gloo tells the thread so itself, unless the connection broke in the middle of that very message.
        But it does refuse any new message there.
        """
        for peer, message in {message.peer: message for message in self._awaited.copy()}.items():
            try:
                self.receive(torch.empty(1), peer, _UNANSWERED_TAG)
            except RunFailure:
                time.sleep(_SECONDS_TO_WAKE)  # the peer may have left in good order, just after its message
                if message in self._awaited:
                    raise

    def hang_up(self) -> None:
        """Close all connections, which gloo does when any wait times out."""
        for peer in set(range(self.group.size())) - {self.group.rank()}:
            with suppress(RuntimeError):
                self.group.recv([torch.empty(1)], peer, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))

    def _with(self, peer: int, call: Callable[..., T], *arguments: object) -> T:
        """Make a call of torch's that concerns this peer, whom its error would know only by an address."""
        try:
            return call(*arguments)
        except RuntimeError as error:
            raise RunFailure(
                f"The exchange with rank {self._ranks[peer]} failed: it has ended, died, stayed silent for "
                "too long, or lost another rank. Look at the output of the rank that failed first."
            ) from error
