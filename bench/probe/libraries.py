"""What the probe knows of scripts that are written for Horovod or BytePS. It goes by names alone.

Neither library can be installed with pip any more, so a script that imports one gets Lockstep's build. Such
a script has no process group. It joins its ranks by `init`, and waits for them in `synchronize`.
"""

import ast
import linecache
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

from bench.system.patching import Wrapper, around, once_imported


@dataclass(frozen=True)
class ExchangeLibrary:
    """The names by which one of the two is known."""

    name: str
    transport: str
    launcher: str
    operations: str  # the module that has `init` and `synchronize`
    broadcasts: str  # the module that has `broadcast_optimizer_state`


LIBRARIES = {
    "horovod": ExchangeLibrary(
        "Horovod", "Horovod's gloo", "horovodrun", "horovod.torch.mpi_ops", "horovod.torch.functions"
    ),
    "byteps": ExchangeLibrary("BytePS", "BytePS's servers", "bpslaunch", "byteps.torch.ops", "byteps.torch"),
}
provided: set[str] = set()  # the packages that this process has got from Lockstep
joined: set[ExchangeLibrary] = set()  # those of them whose `init` it has called
_compressing: set[str] = set()


def on_required_import(action: Callable[[str], object], launcher: str) -> None:
    """Call `action` with either package's name, just before Python looks for it, if it is really needed.

    Many programs merely try to import them, and must go on without. So it counts as needed only if it is
    imported outside any `try`, or if the ranks were started by its own `launcher`.
    """

    class _Finder:
        @staticmethod
        def find_spec(name: str, *_: object) -> ModuleSpec | None:
            if name in LIBRARIES and (LIBRARIES[name].launcher == launcher or _is_required()):
                action(name)
                provided.add(name)
            return None  # the usual finders now look for it

    sys.meta_path.insert(0, _Finder())


def _is_required() -> bool:
    """Return whether the import that is under way is by a statement that no `try` guards."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if not frame:
        return False
    line = frame.f_lineno
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    enclosing = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
    is_guarded = any(isinstance(node, ast.Try) and node.handlers for node in enclosing)
    return not is_guarded and any(isinstance(node, ast.Import | ast.ImportFrom) for node in enclosing)


def compression() -> str | None:
    """Return the name of the compression to float16 that either library has applied, if one has."""
    return next((f"{name}'s compression to float16" for name in sorted(_compressing)), None)


@dataclass
class LibraryAdapters:
    """Tells a listener of the libraries' events, for the rest of the process's life."""

    joining: Callable[[int, int], AbstractContextManager[object]]  # takes the rank and the world size
    waiting: Callable[[str], AbstractContextManager[object]]  # takes the operation's name
    # `broadcast_optimizer_state` makes a step with zero gradients, only to have the state created.
    setting_up: Callable[[], AbstractContextManager[object]]
    note: Callable[[str], None]

    def install(self) -> None:
        for package, library in LIBRARIES.items():
            once_imported(library.operations, partial(self._watch_operations, package))
            once_imported(library.broadcasts, partial(self._watch_broadcasts, package))
            once_imported(f"{package}.torch.compression", partial(_watch_compression, package))

    def _watch_operations(self, package: str, operations: Any) -> None:
        if package not in provided:  # as under `bench.parallelize`
            return
        library = LIBRARIES[package]

        @around(operations, "init")
        def _(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
            joined.add(library)
            self.note(
                f"{library.name} was Lockstep's build for CPU tensors. Any tensor on a GPU was copied to the "
                "host for its exchange, and back."
            )
            with self.joining(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])):
                return original(*args, **kwargs)

        @around(operations, "synchronize")
        def _(original: Wrapper, handle: int) -> Any:
            with self.waiting(f"{library.name}'s synchronize"):
                return original(handle)

    def _watch_broadcasts(self, package: str, broadcasts: Any) -> None:
        @around(broadcasts, "broadcast_optimizer_state")
        def _(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
            with self.setting_up():
                return original(*args, **kwargs)


def _watch_compression(package: str, module: Any) -> None:
    @around(module.FP16Compressor, "compress")
    def _(original: Wrapper, tensor: Any) -> Any:
        _compressing.add(LIBRARIES[package].name)
        return original(tensor)
