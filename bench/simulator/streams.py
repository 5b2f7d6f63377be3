"""Keeps the kernels in order with what the runtime has queued.

A kernel computes at once, on the thread that launches it. NCCL's calls are queued on their stream instead, so
a kernel must first wait for whatever is ahead of it there.
"""

import ctypes
from functools import cache

import torch

from bench import simulator

_DEVICE_TO_DEVICE = 3  # a cudaMemcpyKind


@cache
def _runtime() -> ctypes.CDLL:
    # By its name alone, the loader gives the library that is loaded already.
    return ctypes.CDLL(simulator.CUDA_LIBRARY)


@cache
def _queued() -> ctypes.c_int:
    return ctypes.c_int.in_dll(_runtime(), "lockstep_queued")


def wait_for_stream() -> None:
    """Sleep until the current stream has done all that is queued on it."""
    if _queued().value:
        torch.cuda.check_error(_runtime().lockstep_wait_for_stream(_current_stream()))


def copy_async(destination: int, source: int, size: int) -> None:
    """Copy bytes between two device pointers in the current stream's order, without waiting for it."""
    arguments = ctypes.c_void_p(destination), ctypes.c_void_p(source), ctypes.c_size_t(size)
    torch.cuda.check_error(_runtime().cudaMemcpyAsync(*arguments, _DEVICE_TO_DEVICE, _current_stream()))


def _current_stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
