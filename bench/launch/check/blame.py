"""Tells a failure that is Lockstep's own from one of the script's, by the output of the process that failed.

Our wrappers and modes lie between a script and torch, so nearly every traceback has frames of ours, and one
of them is the innermost whenever torch's C++ raises. Such a frame only passes the script's own call on. An
error is ours if the innermost of our frames was doing anything else, with none of the script's below it.
"""

import ast
import linecache
import re
import signal
import sysconfig
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bench.errors import format_error
from bench.simulator import GAP

FAULT_OF_OURS = "That is a fault of Lockstep's, and not of the script."
_HAS_FAILED = "the check itself failed"  # begins the reason of a listener that has caught its own error
_PACKAGE = Path(__file__).parents[2]
# What runs within a script because it is being checked. A script may also use the rest, as a library.
_HOOKS = ("probe", "verify/twin", "simulator", "launch/script/site", "system/patching.py")
_PATCHING = _PACKAGE / "system/patching.py"
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = re.compile(r"(?m)^(The above exception was the direct cause|During handling of the above).*\s*\Z")
_FRAME = re.compile(r'(?m)^\s*File "(.+)", line (\d+)')
_WRONG_CALL = re.compile(r"TypeError: \S+\(\) (got|missing|takes) ")
# What needs more of a GPU than either stand-in has: its libraries, its compilers or its driver.
_NEEDS_REAL_GPU = re.compile(
    r"triton|nvcc|nvrtc|ptxas|cudnn|cublas|cusolver|cusparse|cufft|nvml|libcuda|cuda[ _](driver|home)"
    r"|nvidia[ -](driver|smi)|no kernel image|flash[ _-]?att",
    flags=re.IGNORECASE,
)
_MENTIONS_GPU = re.compile(
    r"cuda|nccl|\bgpus?\b|'CPU' backend|not implemented for '(Half|BFloat16)'|dummy base class",
    flags=re.IGNORECASE,
)
# A slip or a missing package is none of a stand-in's doing, whatever its name.
_SCRIPTS_OWN = re.compile(r"^(Name|Key|Attribute|Type|FileNotFound|ModuleNotFound)Error|install")
_ABOUT_SHAPES = re.compile(r"size of tensor|shape|sizes? of|batch_size \(|target size|broadcast", re.I)
_USE_SIMULATED = (
    "Check it on real GPUs, or with device=simulated, which needs a CUDA build of torch and a C++ compiler."
)
_CRASHES = (-signal.SIGSEGV, -signal.SIGILL)


class _Failure(NamedTuple):
    """One traceback."""

    frames: list[tuple[Path, int]]  # each a file and a line, from the outermost in
    error: str  # the first line of its message


def fault_of_ours(name: str, log: str, exitcode: int | None, device: str | None) -> str | None:
    """Say why it is Lockstep's doing that a process has failed, with a way out, or return None if it is not.

    `device` is the kind that the launch gave the script: cpu, cuda or simulated. It is None if the script
    is known to run on that, as it is when only the twin fails.
    """
    failures = list(_failures_in(log))
    # A script may catch the error, print it and exit. Otherwise a gap that it has got past does not count.
    gap = gap_in("\n".join(failure.error for failure in failures) if failures else log)
    if gap:
        return gap
    for failure in failures:
        place = _own_place(failure)
        if place:
            return (
                f"Lockstep's own code failed in {name}, at {place}, with {failure.error}. {FAULT_OF_OURS} "
                f"Please report it, with logs/{name}.log."
            )
    if failures and device:
        return _of_stand_in(name, failures[0].error, device)
    if device == "simulated" and exitcode in _CRASHES:
        return (
            f"Native code crashed in {name}, as a library's own GPU kernels do on simulated GPUs. Check it "
            "on real GPUs, or with device=cpu."
        )
    return None


def gap_in(output: str) -> str | None:
    """Return what the simulator has said it cannot do, with a way out, if some output has that."""
    found = re.search(f"{re.escape(GAP)}.*", output)
    if not found:
        return None
    return (
        f"{found[0].rstrip('. ')}. That is a gap in Lockstep's simulator, and no fault of the script. "
        "Check it on real GPUs, or with device=cpu."
    )


def is_about_shapes(error: str) -> bool:
    """Return whether an error says that tensors did not fit together."""
    return bool(_ABOUT_SHAPES.search(error))


def in_words(reason: str, name: str) -> str:
    """Return why a listener has given up, and add whose fault that is if its own code has failed."""
    if not reason.startswith(_HAS_FAILED):
        return reason
    return gap_in(reason) or f"{reason.rstrip('.')}. {FAULT_OF_OURS} Please report it, with logs/{name}.log."


def in_launcher(error: Exception, logs: Path) -> str:
    """Keep the traceback of an error in the launcher's own code, and return what to tell the user."""
    logs.mkdir(parents=True, exist_ok=True)
    (logs / "launcher.log").write_text("".join(traceback.format_exception(error)))
    return (
        f"Lockstep's own code failed while it judged the script, with {format_error(error).rstrip('.')}. "
        f"{FAULT_OF_OURS} Please report it, with logs/launcher.log."
    )


def _of_stand_in(name: str, error: str, device: str) -> str | None:
    """Blame what took the GPUs' place for an error that speaks of them."""
    if device == "cuda" or _SCRIPTS_OWN.search(error):
        return None
    if not (_NEEDS_REAL_GPU.search(error) or (device == "cpu" and _MENTIONS_GPU.search(error))):
        return None
    if device == "cpu":
        stand_in, way_out = "the CPU", _USE_SIMULATED
    else:
        stand_in, way_out = "simulated GPUs", "Check it on real GPUs, or with device=cpu."
    return (
        f"The script needs more of a GPU than it got from {stand_in}: {name} failed with {error}. That need "
        f"not be a fault of the script. {way_out}"
    )


def _failures_in(log: str) -> Iterator[_Failure]:
    """Yield a log's last traceback, and then those of the errors that led to it."""
    before, found, text = log.rpartition(_TRACEBACK)
    while found:
        error = re.search(r"(?m)^\S.*", text)
        if not error:
            return
        frames = [(Path(file), int(line)) for file, line in _FRAME.findall(text[: error.start()])]
        yield _Failure(frames, error[0].rstrip(". "))
        if not _CHAINED.search(before):
            return
        before, found, text = before.rpartition(_TRACEBACK)


def _own_place(failure: _Failure) -> str | None:
    """Return the file and line of ours at which an error arose, or None if it only passed through."""
    for depth, (file, line) in enumerate(reversed(failure.frames)):
        if any(file.is_relative_to(_PACKAGE / part) for part in _HOOKS):
            # The arguments that torch's function takes do not fit the wrapper that we put in its place.
            is_misfit = file == _PATCHING and depth == 0 and _WRONG_CALL.match(failure.error)
            has_escaped = "Unwatchable" in failure.error.partition(":")[0]
            is_ours = is_misfit or has_escaped or not _acts_for_script(file, line)
            return f"{file.relative_to(_PACKAGE)}:{line}" if is_ours else None
        if not _is_library(file):
            return None
    return None


def _is_library(file: Path) -> bool:
    is_installed = any(part.endswith("-packages") for part in file.parts)
    is_known = file.is_relative_to(_PACKAGE) or file.is_relative_to(sysconfig.get_path("stdlib"))
    return is_installed or is_known or str(file).startswith("<")


def _acts_for_script(file: Path, line: int) -> bool:
    """Return whether a line of ours passes a call on, or raises on purpose as the real thing would."""
    nodes = [node for node in _nodes_of(file) if node.lineno <= line <= (node.end_lineno or 0)]
    signatures = [node.args for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
    given = {argument.arg for s in signatures for argument in (*s.posonlyargs, *s.args)} - {"cls"}
    packed = {"args", *(signature.vararg.arg for signature in signatures if signature.vararg)}
    for node in nodes:
        match node:
            case ast.Raise() | ast.Yield():  # an error in a block is thrown in at its context's yield
                return True
            case ast.Call(ast.Name(name)) if name in given:
                return True
            case ast.Call(ast.Name("next" | "iter"), [ast.Name() | ast.Attribute(), *_]):  # of its loader
                return True
            case ast.Starred(ast.Name(name) | ast.Attribute(attr=name)) if name in packed:
                return True
    return False


@cache
def _nodes_of(file: Path) -> list[ast.stmt | ast.expr]:
    tree = ast.parse("".join(linecache.getlines(str(file))))
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
