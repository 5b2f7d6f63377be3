"""Tells the script's own code from that of its libraries, by the files of the frames on the stack."""

import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from urllib.parse import unquote, urlparse

import torch

_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"
_FRAMEWORKS = {"accelerate", "deepspeed", "lightning", "transformers"}
_PIPELINES = ("torch.distributed.pipelining.", "deepspeed.runtime.pipe.")
# We build these two into our cache, and not among the installed packages.
_BUILT_BY_US = re.compile(r"/(horovod|byteps)/(torch|common|runner)/")


@cache
def is_script(filename: str) -> bool:
    """Return whether a file is the script's own. An installed package is, if it is what was started."""
    if filename.startswith((_OURS, _TORCH, "<")) or _BUILT_BY_US.search(filename):
        return False
    if f"-packages{os.sep}" in filename:
        return f"-packages{os.sep}{_started_package()}{os.sep}" in filename
    if filename.startswith(_editable_libraries()):
        return _started_package() in Path(filename).parts
    return not filename.startswith(_STANDARD)


def _started_package() -> str | None:
    """Return the package that was started with `-m`, or by a console script of its own."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None):
        return str(main.__package__).partition(".")[0] or None
    file = Path(getattr(main, "__file__", None) or "")
    if file.suffix or not file.is_file():
        return None
    imported = re.search(r"^from (\w+)", file.read_text(errors="replace"), re.MULTILINE)
    return imported[1] if imported else None


@cache
def _editable_libraries() -> tuple[str, ...]:
    """Return the folders of editable installations, but not one that the script lies or runs in."""
    own = [Path.cwd(), Path(getattr(sys.modules["__main__"], "__file__", None) or ".").absolute()]
    records = [record for entry in sys.path for record in Path(entry).glob("*.dist-info/direct_url.json")]
    folders = []
    for record in records:
        with suppress(OSError, ValueError, KeyError):  # only an editable one has these keys
            origin = json.loads(record.read_text())
            folder = Path(unquote(urlparse(origin["url"]).path))
            if origin["dir_info"]["editable"] and not any(path.is_relative_to(folder) for path in own):
                folders.append(f"{folder}{os.sep}")
    return tuple(folders)


def stack() -> Iterator[FrameType]:
    """Yield the frames of this thread, from the innermost out."""
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def caller(skip_torch: bool = False) -> FrameType:
    """Return the innermost frame that is not ours, or the outermost if there is none."""
    skipped = (_OURS, _TORCH) if skip_torch else _OURS
    for frame in stack():
        if not frame.f_code.co_filename.startswith(skipped):
            break
    return frame


def file_and_line(frame: FrameType) -> str:
    """Return where a frame is, as `train.py:31`."""
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def script_line() -> str:
    """Return the innermost line of the script on the stack."""
    return next(
        (file_and_line(frame) for frame in stack() if is_script(frame.f_code.co_filename)), "a library"
    )


def script_lines() -> tuple[str, ...]:
    """Return all lines of the script on the stack, which tell apart the callers of one function."""
    return tuple(file_and_line(frame) for frame in stack() if is_script(frame.f_code.co_filename))


def is_in_pipeline() -> bool:
    """Return whether the present code was reached through torch's or DeepSpeed's pipeline parallelism."""
    return any(str(frame.f_globals.get("__name__")).startswith(_PIPELINES) for frame in stack())


def calling_frameworks() -> set[str]:
    """Return the frameworks through which the present code was reached, for a remedy in their own terms."""
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in stack()}
    return {package.removeprefix("pytorch_") for package in packages} & _FRAMEWORKS
