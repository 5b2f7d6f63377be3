"""`backend=byteps`: the buckets of bucketed.py, summed by BytePS's servers.

A node's ranks first sum among themselves, and only its first rank is a BytePS worker. That cuts the sum into
pieces (pieces.py) and pushes them (worker.py). The servers add the nodes' pieces in the nodes' order, so the
whole is an ordered sum.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast
from weakref import WeakSet

import torch
from torch import Tensor, nn

from bench.parallel.byteps import lookout
from bench.parallel.byteps.pieces import Dealer, piece_bytes
from bench.parallel.byteps.worker import Window, Worker, library, require_summable
from bench.parallel.engine import EngineConfig
from bench.parallel.limits import best_shares
from bench.parallel.transport import InTurn, Node, Pending, Transport, Workers, divide
from bench.parallel.transport.workers import Task
from bench.system import devices

# A window always has room for so many rounds and so many pieces, besides what the links' delay holds.
_LEAST_ROUNDS, _LEAST_PIECES = 2, 8
_WINDOW_SECONDS = 0.03


class BytePSTransport(Transport):
    """Joins the job, and sums by BytePS's own push-pull as it comes, as its two wrappers do.

    BytePS numbers names as it first meets them, so all ranks must first use them in one order.
    """

    def __init__(self) -> None:
        self.bps = library()
        Path(os.environ["BYTEPS_SOCKET_PATH"]).mkdir(exist_ok=True)
        self.bps.init(lazy=False)

    def start_sum(self, tensor: Tensor, name: str, divisor: int = 1, after: Pending | None = None) -> Pending:
        if after:
            after.wait()
        divide(tensor, divisor)
        handle = self.bps.byteps_push_pull(tensor, average=False, name=name)
        return InTurn([partial(self.bps.synchronize, handle)])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        self.bps.broadcast_parameters({name: tensor}, root_rank=0)

    def close(self) -> None:
        self.bps.shutdown()


@contextmanager
def session() -> Iterator[BytePSTransport]:
    """Join the job for the length of a block."""
    transport = BytePSTransport()
    yield transport
    transport.close()  # not after an error: it waits for every peer, and the launcher ends them all anyway


def traffic(ranks_per_node: Sequence[int]) -> float:
    """Return the gradients sent in a step: a push from each node, and within it one to and from each rank."""
    return sum(1 + 2 * (ranks - 1) for ranks in ranks_per_node)


def connect(module: nn.Module, options: EngineConfig) -> tuple[Transport, Transport]:
    """Return a bucketed engine's transport for gradients and its express one. Closing either closes both.

    Every rank must call it. Several engines of a process share its one worker.
    """
    for parameter in module.parameters():
        if parameter.requires_grad:
            require_summable(parameter.dtype)
    node = Node(options)
    connection = _Connection(options, node.is_first)

    def new_transport(is_paced: bool) -> Transport:
        return _WatchedTransport(node.transport(connection.lane(is_paced)), connection)

    for_gradients = new_transport(is_paced=options.has_network)
    express = new_transport(is_paced=False) if options.cross_barrier else for_gradients
    connection.wait_until_joined()
    return for_gradients, express


class _Connection:
    """One engine's use of the process's worker. Only a node's first rank has a worker."""

    def __init__(self, options: EngineConfig, is_worker: bool) -> None:
        self.options = options
        self._worker = _joined_worker(options.timeout.total_seconds()) if is_worker else None
        self._lanes: list[_BetweenNodes] = []
        _open_connections.add(self)

    def lane(self, is_paced: bool) -> Transport | None:
        """Return a new transport between the workers. One that is not paced sends all at once."""
        if not self._worker:
            return None
        options = self.options
        piece = piece_bytes(options.has_network, options.link_bytes_per_second)
        dealer = Dealer(best_shares(len(options.ranks_per_node), options.server_hosts), piece)
        in_transit = 4 * options.link_delay  # there and back, across two links each way
        least = max(_LEAST_ROUNDS * dealer.round_bytes, _LEAST_PIECES * piece)
        least += int(in_transit * (options.link_bytes_per_second or 0))
        window = Window(least if is_paced else math.inf, _WINDOW_SECONDS + in_transit)
        start = partial(self._worker.start_sum, self._worker.new_lane(dealer, window))
        self._lanes.append(_BetweenNodes(start, options.ordered))
        return self._lanes[-1]

    def wait_until_joined(self) -> None:
        if self._worker:
            self._worker.wait_for_peers(self.guard(self._worker.joined), "start")
        else:
            nothing: Future[None] = Future()
            nothing.set_result(None)
            self.guard(nothing).result()

    def guard(self, operation: Future[None]) -> Future[None]:
        """Return a future that also ends when a rank or server is lost. The worker then gives up too."""
        guarded = lookout.guard(operation)
        guarded.add_done_callback(self._pass_on_failure)
        return guarded

    def close(self) -> None:
        """Finish the sums under way. The last connection shuts BytePS down, except in a script."""
        if self not in _open_connections:
            return
        _open_connections.remove(self)
        for lane in self._lanes:
            lane.close()
        if self._worker and not _open_connections and not lookout.is_posted():
            self._worker.leave()

    def _pass_on_failure(self, guarded: Future[None]) -> None:
        failure = guarded.exception()
        if failure and self._worker:
            self._worker.fail(failure)


_open_connections: WeakSet[_Connection] = WeakSet()  # the threads of a dropped one end
_workers: list[Worker] = []  # this process's, once it has joined


def _joined_worker(timeout: float) -> Worker:
    if not _workers:
        _workers.append(Worker(timeout))
    return _workers[0]


class _WatchedTransport(Transport):
    """The transport of any rank, whose operations end in an error when a rank or server is lost."""

    def __init__(self, all_ranks: Transport, connection: _Connection) -> None:
        self._all_ranks = all_ranks
        self._connection = connection

    def start_sum(self, tensor: Tensor, name: str, divisor: int = 1, after: Pending | None = None) -> Pending:
        require_summable(tensor.dtype)
        task = cast(Task, self._all_ranks.start_sum(tensor, name, divisor, after))
        return InTurn([self._connection.guard(task.future).result])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        """The servers can only sum. So the others add zeros, byte by byte, which keeps every bit."""
        with torch.inference_mode(False):  # the threads that sum cannot change a tensor of that mode
            summed = tensor.clone() if tensor.is_inference() else tensor
            flat = summed.detach().view(-1).view(torch.uint8)
            if self._connection.options.ranks[0]:
                flat.zero_()
            self.start_sum(flat, name).wait()
        if summed is not tensor:
            tensor.copy_(summed)

    def close(self) -> None:
        self._connection.close()


class _BetweenNodes(Transport):
    """A worker's sums with the other workers. One thread pushes them in order, and another finishes them.

    A GPU's tensor goes by way of pinned memory, and is divided on the GPU, where the reference divides.
    """

    def __init__(self, start_on_host: Callable[[Tensor], Future[None]], divides_last: bool) -> None:
        self._start_on_host = start_on_host
        self._divides_last = divides_last
        self._pusher = Workers(1)
        self._finisher = Workers(1)

    def start_sum(self, tensor: Tensor, name: str, divisor: int = 1, after: Pending | None = None) -> Pending:
        tensor = tensor.detach()
        first, last = (1, divisor) if self._divides_last else (divisor, 1)
        pushed = self._pusher.start(partial(self._push, tensor, first, after), tensor.device)
        return self._finisher.start(partial(self._finish, tensor, last, pushed), tensor.device)

    def broadcast(self, tensor: Tensor, name: str) -> None:
        raise NotImplementedError("A broadcast reaches the servers as a sum.")

    def close(self) -> None:
        self._finisher.start(lambda: None).wait()

    def _push(
        self, tensor: Tensor, divisor: int, after: Pending | None
    ) -> tuple[Future[None], Tensor | None]:
        """Return the future of the sum, and the pinned memory in which that will be, if any."""
        if after:
            after.wait()
        divide(tensor, divisor)
        if tensor.is_cpu:
            return self._start_on_host(tensor), None
        pinned = devices.pinned_like(tensor).copy_(tensor)
        return self._start_on_host(pinned), pinned

    def _finish(self, tensor: Tensor, divisor: int, pushed: Task) -> None:
        summed, pinned = pushed.wait()
        summed.result()
        if pinned is not None:
            tensor.copy_(pinned, non_blocking=True)
        divide(tensor, divisor)
