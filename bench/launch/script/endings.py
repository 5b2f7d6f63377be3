"""Tells a script that quits in the middle of its training from one that has finished it."""

import ast
import builtins
import linecache
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from bench.system.patching import around
from bench.verify.twin.frames import script_line
from bench.verify.twin.probe import Probe

QUIT = "quit"  # begins the name of a file in the mailbox, which says how a process left its training loop


class Endings:
    """In the script's process. A call that ends it is early if it is made within a loop around the update."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._pid = 0  # of the process that trains, as opposed to a loader's worker that it has forked
        self._lines_at_update: dict[CodeType, int] = {}
        self._has_posted = False

    def install(self) -> None:
        register_optimizer_step_post_hook(self._on_update)
        around(sys, "exit")(partial(self._on_exit, "sys.exit"))
        around(os, "_exit")(partial(self._on_exit, "os._exit"))
        for name in ("exit", "quit"):
            if hasattr(builtins, name):
                around(builtins, name)(partial(self._on_exit, name))

    def _on_update(self, *_: object) -> None:
        self._pid, self._lines_at_update = os.getpid(), _lines()
        if self._has_posted:  # the script caught the SystemExit
            self._probe.mailbox.remove(f"{QUIT}.{self._probe.name}")
            self._has_posted = False

    def _on_exit(self, name: str, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        probe = self._probe
        if self._pid == os.getpid() and not probe.has_ended:
            before = self._lines_at_update
            if any(code in before and _share_a_loop(code, before[code], n) for code, n in _lines().items()):
                how = f"by {name}() at {script_line()}, inside its training loop"
                probe.mailbox.post(f"{QUIT}.{probe.name}", how)
                self._has_posted = True
            if name == "os._exit":  # which skips the handler that would do this
                probe._end()
        return original(*arguments, **named)


def _lines() -> dict[CodeType, int]:
    """Return the line at which each function on the stack stands."""
    lines: dict[CodeType, int] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        lines.setdefault(frame.f_code, frame.f_lineno or 0)
        frame = frame.f_back
    return lines


def _share_a_loop(code: CodeType, first: int, second: int) -> bool:
    # On one line, the function has only been waiting for the one that it called.
    if first != second:
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
                if isinstance(node, ast.For | ast.While):
                    body = range(node.lineno, (node.body[-1].end_lineno or 0) + 1)
                    if first in body and second in body:
                        return True
    return False
