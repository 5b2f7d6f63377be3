"""Tells the script's own code from that of its libraries."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import torch

import bench

_OURS, _TORCH = (f"{Path(package.__file__ or '').parent}{os.sep}" for package in (bench, torch))
_FRAMEWORKS = {"accelerate", "deepspeed", "lightning", "transformers"}
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"


@cache
def is_script(filename: str) -> bool:
    """An installed package is the script if it was started with `-m`."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec and f"-packages{os.sep}{spec.name.partition('.')[0]}{os.sep}" in filename:
        return True
    return not (filename.startswith((_OURS, _STANDARD, "<")) or f"-packages{os.sep}" in filename)


def script_line() -> str:
    """The innermost line of the script on the stack, as `train.py:31`."""
    frame = next((frame for frame in _stack() if is_script(frame.f_code.co_filename)), None)
    return file_and_line(frame) if frame else "a library"


def calling_line() -> str:
    """The innermost line outside torch, whether it is the script's or a library's."""
    return file_and_line(frame) if (frame := _caller()) else "torch"


def is_called_by_script() -> bool:
    return (frame := _caller()) is not None and is_script(frame.f_code.co_filename)


def frameworks() -> set[str]:
    """The packages through which the present code was reached, for a remedy in their own terms."""
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in _stack()}
    return {package.removeprefix("pytorch_") for package in packages} & _FRAMEWORKS


def _caller() -> FrameType | None:
    return next(
        (frame for frame in _stack() if not frame.f_code.co_filename.startswith((_OURS, _TORCH))), None
    )


def file_and_line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back
