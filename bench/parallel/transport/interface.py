"""What every transport promises.

All ranks start a transport's operations in one order, and starting one does not wait for other ranks. Once
started, it finishes by itself. So `wait` is never collective: any thread may call it, in any order, late,
twice or never. It raises if a peer is lost, or stays silent for longer than the options' timeout.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from bench.system.tensors import flatten, is_dense


class Pending(Protocol):
    """An operation that is under way, such as torch's `Work`."""

    def wait(self) -> object: ...


@dataclass(frozen=True)
class InTurn:
    """A `Pending` that is done when each of these calls has returned."""

    waits: Sequence[Callable[[], object]]

    def wait(self) -> None:
        for wait in self.waits:
            wait()


class Transport(Protocol):
    """Collectives that work in place. A name always stands for a tensor of the same size and type."""

    def start_sum(self, tensor: Tensor, name: str, divisor: int = 1, after: Pending | None = None) -> Pending:
        """Start replacing a contiguous tensor with its sum over the ranks, divided by `divisor`.

        An ordered sum divides last, and a native one first. The tensor is ready only once `after` is done.
        """

    def broadcast(self, tensor: Tensor, name: str) -> None: ...

    def close(self) -> None:
        """Leave the job, if that takes anything."""
        return

    def broadcast_all(self, tensors: Iterable[Tensor], name: str) -> None:
        """Give every rank rank 0's dense tensors, whatever their types, in one flat run of bytes."""
        flat, write_back = flatten(filter(is_dense, tensors))
        if len(flat):
            self.broadcast(flat, f"{name}.{len(flat)}")  # a buffer may change its size
            write_back(flat)


class Reducing:
    """The first leg of an ordered sum. When it is done, this rank's slice of the tensor holds the result."""

    def __init__(self, pending: Pending, share: Callable[[], Pending]) -> None:
        self._pending = pending
        self._share: Callable[[], Pending] | None = share

    def wait(self) -> None:
        self._pending.wait()

    def start_sharing(self) -> Pending:
        """Start the second leg, which gives every rank all slices. The first need not be done yet."""
        assert self._share, "a sum is shared only once"
        share, self._share = self._share, None  # it refers to the tensor
        return share()


class SlicedTransport(Transport):
    """Adds in rank order, in two legs: each owner sums one slice of a tensor, and then sends it to all."""

    owner: int | None  # this rank's place among the owners, if it is one

    @abstractmethod
    def slices(self, length: int) -> list[range]:
        """Return what each owner sums of a tensor with that many elements. A slice may be empty."""

    @abstractmethod
    def start_reducing(self, tensor: Tensor, divisor: int = 1, after: Pending | None = None) -> Reducing:
        """Start the first leg of `start_sum`. It leaves the other owners' slices undefined."""

    def start_sum(self, tensor: Tensor, name: str, divisor: int = 1, after: Pending | None = None) -> Pending:
        return self.start_reducing(tensor, divisor, after).start_sharing()
