"""What differs between computing on a CPU and on a GPU: the random state, the clock, and memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import Any

import psutil
import torch
from torch import Tensor

from bench.system import heap


class Cpu:
    name = "cpu"

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def random_state(self) -> Tensor:
        return torch.default_generator.get_state()

    def stream(self) -> object:
        """The one that new work goes into."""
        return None

    def mark(self) -> Any:
        """The moment at which all the work that has been asked for so far is done. It does not wait."""
        return perf_counter()

    def seconds(self, marks: Sequence[Any]) -> Sequence[float]:
        """The marks on `perf_counter`'s clock."""
        return marks

    def counts_memory(self) -> bool:
        return heap.is_counted()

    def allocated(self) -> int:
        return heap.allocated()

    def free_workspaces(self) -> int:
        """Free the scratch memory that libraries hold among the `allocated` bytes, and return its size."""
        return 0

    def free_memory(self) -> int:
        return psutil.virtual_memory().available

    @contextmanager
    def taking_peak(self, peaks: list[int]) -> Iterator[None]:
        """Appends the most that was allocated meanwhile."""
        with heap.sampling(peaks):
            yield


class Cuda(Cpu):
    """The process's current GPU."""

    name = "cuda"

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.cuda.manual_seed(seed)

    def random_state(self) -> Tensor:
        return torch.cat([super().random_state(), torch.cuda.get_rng_state()])

    def stream(self) -> object:
        return torch.cuda.current_stream()

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, marks: Sequence[Any]) -> Sequence[float]:
        last = self.mark()
        last.synchronize()
        now = perf_counter()
        return [now - mark.elapsed_time(last) / 1000 for mark in marks]

    def counts_memory(self) -> bool:
        return True

    def allocated(self) -> int:
        return torch.cuda.memory_allocated()

    def free_workspaces(self) -> int:
        """cuBLAS has one for each thread and stream, of up to 32 MiB, from torch's allocator."""
        before = self.allocated()
        torch._C._cuda_clearCublasWorkspaces()
        return before - self.allocated()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0]

    @contextmanager
    def taking_peak(self, peaks: list[int]) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats()
        yield
        peaks.append(torch.cuda.max_memory_allocated())


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


def copy_aside(target: Tensor, source: Tensor, after: Callable[[], object]) -> Callable[[], None]:
    """From a GPU to pinned memory, once the work asked for so far is done and `after` has returned.

    Call the result in another thread. It uses a stream of its own, so compute waits neither for the copy
    nor for a collective that `after` waits for.
    """
    ready, stream = torch.cuda.Event(), _side_stream(source.device)
    ready.record()

    def copy() -> None:
        with torch.cuda.device(source.device), torch.cuda.stream(stream):
            stream.wait_event(ready)
            after()
            target.copy_(source, non_blocking=True)
            done = torch.cuda.Event(blocking=True)
            done.record()
        done.synchronize()

    return copy


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
