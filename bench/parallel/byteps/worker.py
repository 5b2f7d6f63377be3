"""This process as a BytePS worker, which pushes pieces of tensors to the servers and gets their sums back.

It calls the push-pull of the patch `08-direct-push-pull`. That returns at once. When the sum has arrived in
the piece's own memory, BytePS writes the piece's key into a pipe. One thread reads the pipe and sends what
then has room. So no caller ever blocks inside BytePS, which would wait for a lost peer for good.
"""

import ctypes
import importlib
import os
import select
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bench.errors import BadInput, RunFailure
from bench.parallel.byteps.pieces import Dealer, ServerPiece
from bench.parallel.byteps.runtime import BUILD_VARIABLE

# The types that the servers can add, with BytePS's numbers for them.
_TYPES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.uint8: 3,
    torch.int32: 4,
    torch.int8: 5,
    torch.int64: 6,
    torch.bfloat16: 11,
}
_KEY = struct.Struct("Q")
# A lane uses so many keys in turn, one for each round. A server keeps the last sum of each.
_KEYS_OF_A_LANE = 32
_LONGEST_POLL_SECONDS = 3600


def library(module: str = "byteps.torch") -> Any:
    """Import a module of our build, whatever other BytePS is installed."""
    build = os.environ[BUILD_VARIABLE]
    if build not in sys.path:
        sys.path.insert(0, build)
    return importlib.import_module(module)


def require_summable(dtype: torch.dtype) -> None:
    """Refuse a type that the servers cannot add. They add a complex number's two parts."""
    if dtype.to_real() not in _TYPES:
        raise BadInput(f"BytePS's servers cannot add {dtype}. Use another type, or the backend bucketed.")


class Window:
    """How many bytes a lane may have under way. Workers need not agree on it.

    With too few the links idle. With too many, a colocated server's answers queue behind later pushes, and so
    does whatever is urgent. So it allows what was answered in the last `seconds`, which needs no knowledge
    of the link: that grows for as long as an answer takes less than `seconds`.
    """

    def __init__(self, least_bytes: float, seconds: float) -> None:
        self._least_bytes = least_bytes
        self._seconds = seconds
        self._answers: deque[tuple[float, int]] = deque()  # when, and how many bytes
        self._answered = 0
        self._under_way = 0

    def has_room(self, now: float) -> bool:
        while self._answers and self._answers[0][0] < now - self._seconds:
            self._answered -= self._answers.popleft()[1]
        return self._under_way < max(self._least_bytes, self._answered)

    def note_sent(self, size: int) -> None:
        self._under_way += size

    def note_answered(self, size: int, now: float) -> None:
        self._under_way -= size
        self._answered += size
        self._answers.append((now, size))


@dataclass
class Lane:
    """A queue of sums, which all workers start in one order. It has keys of its own."""

    first_key: int
    dealer: Dealer
    window: Window
    waiting: deque["_Round"] = field(default_factory=deque)
    rounds_sent: int = 0


@dataclass(eq=False)
class _TensorSum:
    tensor: Tensor  # BytePS has only its address
    rounds_left: int
    done: Future[None]


@dataclass
class _Round:
    lane: Lane
    whole: _TensorSum
    pieces: list[ServerPiece]
    answers: int = 0

    @property
    def nbytes(self) -> int:
        return sum(len(piece.elements) for piece in self.pieces) * self.whole.tensor.itemsize


class Worker:
    """Joins the job that the process's variables describe. A process has at most one at a time."""

    def __init__(self, timeout: float) -> None:
        path = library().ops.c_lib.__file__
        self._blocking = ctypes.CDLL(path)
        # This call keeps the GIL, since winning it back can take far longer than the call.
        self._push_pull = ctypes.PyDLL(path).byteps_direct_push_pull
        number = ctypes.c_int
        self._push_pull.argtypes = [number, ctypes.c_uint64, ctypes.c_void_p, number, number, number]
        self._push_pull.restype = None
        self._rank = int(os.environ["DMLC_WORKER_ID"])
        self._timeout = timeout
        self._reading_end, self._writing_end = os.pipe()
        self._lock = threading.Lock()
        self._lanes = 0
        self._under_way: dict[int, _Round] = {}  # by key
        self._unfinished: set[_TensorSum] = set()
        self._last_progress = 0.0
        self._failure: BaseException | None = None
        self.joined = _in_background(self._blocking.byteps_direct_join)
        threading.Thread(target=self._read_answers, name="lockstep-byteps", daemon=True).start()

    def new_lane(self, dealer: Dealer, window: Window) -> Lane:
        """All workers must make their lanes in one order."""
        self._lanes += 1
        return Lane(self._lanes * _KEYS_OF_A_LANE, dealer, window)

    def start_sum(self, lane: Lane, tensor: Tensor) -> Future[None]:
        """Start replacing a flat CPU tensor by its sum over the workers. It never blocks."""
        if not (tensor.is_cpu and tensor.is_contiguous()):
            raise ValueError("BytePS sums only tensors that lie in one run of the host's memory.")
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        done: Future[None] = Future()
        with self._lock:
            rounds = lane.dealer.deal(tensor.numel(), tensor.itemsize)
            if self._failure:
                done.set_exception(self._failure)
            elif not rounds:
                done.set_result(None)
            else:
                if not self._unfinished:
                    self._last_progress = time.monotonic()
                whole = _TensorSum(tensor, len(rounds), done)
                self._unfinished.add(whole)
                lane.waiting.extend(_Round(lane, whole, pieces) for pieces in rounds)
                self._send_what_fits(lane)
        return done

    def leave(self) -> None:
        """Wait until all workers leave, which ends the servers. All sums must be done."""
        self.wait_for_peers(_in_background(self._blocking.byteps_direct_leave), "shut down")
        self.fail(RunFailure("BytePS has been shut down, and its servers have ended."))
        os.close(self._writing_end)

    def fail(self, failure: BaseException) -> None:
        """Fail all sums, now and later. Those under way keep their tensors, for a late answer's sake."""
        with self._lock:
            self._failure = self._failure or failure
            unfinished, self._unfinished = self._unfinished, set()
        for whole in unfinished:
            whole.done.set_exception(failure)

    def wait_for_peers(self, operation: Future[None], what: str) -> None:
        """Wait until BytePS has done `what`, for which it needs every process of the job."""
        try:
            operation.result(self._timeout)
        except TimeoutError:
            raise self._timed_out(f"BytePS did not {what}") from None

    def _send_what_fits(self, lane: Lane) -> None:
        """Send whole rounds, in order. So the oldest is under way on every worker, and none can be stuck."""
        while lane.waiting and lane.window.has_room(time.monotonic()):
            key = lane.first_key + lane.rounds_sent % _KEYS_OF_A_LANE
            if key in self._under_way:
                return
            sent = self._under_way[key] = lane.waiting.popleft()
            lane.rounds_sent += 1
            lane.window.note_sent(sent.nbytes)
            tensor = sent.whole.tensor
            # Each worker begins with another server, so that no link gets all pushes at once.
            for server, elements in sorted(sent.pieces, key=lambda p: (p.server < self._rank, p.server)):
                address = tensor.data_ptr() + elements.start * tensor.itemsize
                size = len(elements) * tensor.itemsize
                self._push_pull(server, key, address, size, _TYPES[tensor.dtype], self._writing_end)

    def _read_answers(self) -> None:
        pipe = select.poll()
        pipe.register(self._reading_end, select.POLLIN)
        while True:
            waited = time.monotonic() - self._last_progress if self._unfinished else 0
            seconds_left = min(max(self._timeout - waited, 0), _LONGEST_POLL_SECONDS)
            if pipe.poll(1000 * seconds_left):
                keys = os.read(self._reading_end, 1024 * _KEY.size)
                if not keys:
                    os.close(self._reading_end)
                    return
                self._finish([key for (key,) in _KEY.iter_unpack(keys)])
            elif not seconds_left:
                self.fail(self._timed_out("BytePS's servers did not answer"))

    def _finish(self, keys: list[int]) -> None:
        with self._lock:
            if self._failure:
                return
            self._last_progress = time.monotonic()
            finished = [done for done in map(self._take_answer, keys) if done]
        for done in finished:
            done.set_result(None)

    def _take_answer(self, key: int) -> Future[None] | None:
        """Note that one piece of a round is back, and return its tensor's future if that is now whole."""
        answered = self._under_way[key]
        answered.answers += 1
        if answered.answers < len(answered.pieces):
            return None
        del self._under_way[key]
        answered.lane.window.note_answered(answered.nbytes, self._last_progress)
        self._send_what_fits(answered.lane)
        answered.whole.rounds_left -= 1
        if answered.whole.rounds_left:
            return None
        self._unfinished.remove(answered.whole)
        return answered.whole.done

    def _timed_out(self, what: str) -> RunFailure:
        return RunFailure(
            f"{what} within {self._timeout:g} s. Some rank or server is stuck, gone or cannot be reached."
        )


def _in_background(call: Callable[[], object]) -> Future[None]:
    """Make a call that may never return, on a thread that does not keep the process from exiting."""
    done: Future[None] = Future()

    def run() -> None:
        call()
        done.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return done
