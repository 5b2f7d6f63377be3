"""Tells a script that quits in the middle of its training from one that has finished it.

A script quits if an exit or an exception leaves one of the loops around its last update. A loop that runs
out, or is left by `break` or `return`, has finished.
"""

import ast
import builtins
import dis
import inspect
import linecache
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import dropwhile, takewhile
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from bench.probe.frames import caller, file_and_line, is_script, script_line, stack
from bench.probe.hooks import Listener, listening
from bench.system.patching import around


class Endings(Listener):
    """Calls `on_end` as a process that has trained ends, with how it quit, or None if it finished."""

    def __init__(self, on_end: Callable[[str | None], None], tells_how: bool = True) -> None:
        """Without `tells_how` it always passes None, and costs a step next to nothing."""
        self._tells_how = tells_how
        self._on_end = on_end
        self._pid = 0  # of the process that trains, as opposed to a loader's worker that it has forked
        # The frames whose loops led to the last update, with their lines then. One that is over still
        # tells where it was left, which is the only trace of a SystemExit or of a swallowed error.
        self._loops: dict[FrameType, int] = {}
        self._how: str | None = None

    def install(self) -> None:
        """Listen for the rest of the process's life."""
        listening(self)
        around(sys, "exit")(partial(self._exit, "sys.exit"))
        around(os, "_exit")(partial(self._exit, "os._exit"))
        for name in ("exit", "quit"):
            if hasattr(builtins, name):
                around(builtins, name)(partial(self._exit, name))

    def on_step_skipped(self) -> None:
        self.after_step(None)

    def after_step(self, optimizer: Optimizer | None) -> None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            # Unlike atexit, this also runs in a rank that multiprocessing has forked.
            Finalize(None, self._end, exitpriority=100)
        if not self._tells_how:
            return
        # Not the step's own frames, whose variables would make it seem that the script keeps its state.
        stepper = caller(skip_torch=True)
        frames = dropwhile(lambda frame: frame is not stepper, _own_frames())
        self._loops = {f: f.f_lineno for f in frames if _loops_around(f.f_code.co_filename, f.f_lineno)}
        self._how = None  # the script may have caught a SystemExit

    def _exit(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._pid == os.getpid():
            if any(map(self._is_in_its_loop, self._loops.keys() & _own_frames())):
                self._how = f"by {name}() at {script_line()}, inside its training loop"
            if name == "os._exit":  # which skips the finalizers
                self._end()
        return original(*args, **kwargs)

    def _end(self) -> None:
        for frame in self._loops.keys() - _own_frames():
            if not self._how and self._is_in_its_loop(frame) and _was_left_by_an_exception(frame):
                line = file_and_line(frame)
                self._how = f"when a SystemExit or a caught error left its training loop at {line}"
        self._loops = {}
        self._pid = 0  # multiprocessing calls os._exit after the finalizers
        self._on_end(self._how)

    def _is_in_its_loop(self, frame: FrameType) -> bool:
        loops = _loops_around(frame.f_code.co_filename, self._loops[frame])
        # A library's frame that has not moved may only be waiting for the whole script, as a launcher's is.
        is_waiting = frame.f_lineno == self._loops[frame] and not is_script(frame.f_code.co_filename)
        return not is_waiting and any(frame.f_lineno in lines for lines in loops)


def _own_frames() -> list[FrameType]:
    """Return this process's frames. One that multiprocessing has forked has its parent's above them."""
    return list(takewhile(lambda frame: frame.f_code.co_name != "_bootstrap", stack()))


def _was_left_by_an_exception(frame: FrameType) -> bool:
    code = frame.f_code
    # Some libraries end their loops by StopIteration, and a generator may only be waiting.
    if not is_script(code.co_filename) or code.co_flags & inspect.CO_GENERATOR:
        return False
    has_run_out = "next(" in linecache.getline(code.co_filename, frame.f_lineno)
    return not (has_run_out or dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN"))


@cache
def _loops_around(filename: str, line: int) -> list[range]:
    """Return the lines of each loop that has this line in it."""
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
        loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
        spans = (range(loop.lineno, (loop.body[-1].end_lineno or 0) + 1) for loop in loops)
        return [lines for lines in spans if line in lines]
    return []
