"""The CPU and a GPU behind one interface: their random generators, their clocks and their memory.

A GPU works behind the host, so code that times it takes a `mark` at each moment of interest, which does not
wait, and turns the marks into seconds later.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import Any, cast

import numpy as np
import psutil
import torch
from torch import Tensor

from bench.probe.private.cuda import clear_cublas_workspaces
from bench.system import heap


def seed_everything(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python, since the user's code may draw from any."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # It is in a process that has taken a GPU.
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def random_states() -> object:
    """Return a value that changes whenever anything draws from one of the host's global generators."""
    numpy = cast(Any, np.random.get_state(legacy=False))["state"]
    return (torch.get_rng_state().tolist(), numpy["key"].tolist(), numpy["pos"], random.getstate())


class Cpu:
    """The host's processor. It is also the base class of every other device."""

    name = "cpu"

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def random_state(self) -> Tensor:
        return torch.default_generator.get_state()

    def stream(self) -> object:
        """Return the stream that new work goes into."""
        return None

    def mark(self) -> Any:
        """Stand for the moment at which all the work asked for so far is done, without waiting for it."""
        return perf_counter()

    def seconds(self, marks: Sequence[Any]) -> Sequence[float]:
        """Return the times of the marks on `perf_counter`'s clock, waiting for the device if need be."""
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

    def taking_peak(self, peaks: list[int]) -> AbstractContextManager[None]:
        """Append to `peaks` the most that was allocated during the block."""
        return heap.sampling(peaks)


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
        # cuBLAS has one for each thread and stream, of up to 32 MiB, from torch's allocator.
        before = self.allocated()
        clear_cublas_workspaces()
        return before - self.allocated()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0]

    @contextmanager
    def taking_peak(self, peaks: list[int]) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats()
        yield
        peaks.append(torch.cuda.max_memory_allocated())


def pinned_like(tensor: Tensor) -> Tensor:
    """Return room for a device's tensor on the host, in memory that a GPU can copy to and from by itself."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
