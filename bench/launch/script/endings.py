"""Tells a script that quits in the middle of its training from one that has finished it."""

import ast
import builtins
import dis
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from bench.system.patching import around
from bench.verify.twin.frames import file_and_line, is_script, script_line
from bench.verify.twin.probe import Probe

QUIT = "quit"  # begins the name of a file in the mailbox, which says how a process left its training loop


class Endings:
    """In the script's process. It ends early if an exit or an exception leaves a loop around the update.

    A loop that runs out, or is left by `break` or `return`, has finished.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._pid = 0  # of the process that trains, as opposed to a loader's worker that it has forked
        # The frames whose loops led to the last update, with their lines then. One that is over still
        # tells where it was left, which is the only trace of a SystemExit or of a swallowed error.
        self._loops: dict[FrameType, int] = {}
        self._how: str | None = None

    def install(self) -> None:
        register_optimizer_step_post_hook(self._on_update)
        around(sys, "exit")(partial(self._on_exit, "sys.exit"))
        around(os, "_exit")(partial(self._on_exit, "os._exit"))
        for name in ("exit", "quit"):
            if hasattr(builtins, name):
                around(builtins, name)(partial(self._on_exit, name))

    def _on_update(self, *_: object) -> None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            Finalize(None, self._post, exitpriority=200)  # before the probe's own, which tells of the end
        self._loops = {
            frame: frame.f_lineno
            for frame in _stack()
            if _loops_around(frame.f_code.co_filename, frame.f_lineno)
        }
        self._how = None  # the script may have caught a SystemExit

    def _on_exit(self, name: str, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._pid == os.getpid():
            if any(map(self._is_in_its_loop, self._loops.keys() & _stack())):
                self._how = f"by {name}() at {script_line()}, inside its training loop"
            if name == "os._exit":  # which skips the handlers that would do this
                self._post()
                self._probe._end()
        return original(*arguments, **named)

    def _post(self) -> None:
        for frame in self._loops.keys() - _stack():
            if not self._how and self._is_in_its_loop(frame) and _was_left_by_an_exception(frame):
                line = file_and_line(frame)
                self._how = f"when a SystemExit or a caught error left its training loop at {line}"
        self._loops = {}
        if self._how and not self._probe.has_ended:
            self._probe.mailbox.post(f"{QUIT}.{self._probe.name}", self._how)

    def _is_in_its_loop(self, frame: FrameType) -> bool:
        loops = _loops_around(frame.f_code.co_filename, self._loops[frame])
        # A library's frame that has not moved may only be waiting for the whole script, as a launcher's is.
        is_waiting = frame.f_lineno == self._loops[frame] and not is_script(frame.f_code.co_filename)
        return not is_waiting and any(frame.f_lineno in lines for lines in loops)


def _stack() -> Iterator[FrameType]:
    """Give this process's own frames. One that multiprocessing has forked has its parent's above them."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_bootstrap":
        yield frame
        frame = frame.f_back


def _was_left_by_an_exception(frame: FrameType) -> bool:
    """Libraries are not asked, since some end their loops by StopIteration. A generator may be waiting."""
    code = frame.f_code
    if not is_script(code.co_filename) or code.co_flags & inspect.CO_GENERATOR:
        return False
    has_run_out = "next(" in linecache.getline(code.co_filename, frame.f_lineno)
    return not (has_run_out or dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN"))


@cache
def _loops_around(filename: str, line: int) -> list[range]:
    return [lines for lines in _loops_in(filename) if line in lines]


@cache
def _loops_in(filename: str) -> list[range]:
    """Return the lines of each loop in a file."""
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
        loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
        return [range(loop.lineno, (loop.body[-1].end_lineno or 0) + 1) for loop in loops]
    return []
