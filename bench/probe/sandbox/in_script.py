"""The sandbox's part inside each Python process of a script. Every such process imports it, so it is light.

It notes in a file what the script tries to write or reach. The sandbox's safety does not depend on that: it
tells the launcher what to prepare for, and what to tell the user. It also makes renaming work in the view.
"""

import errno
import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from bench.system.patching import around, once_imported

ATTEMPTS = "attempts"  # the file in the mailbox. Each line is JSON: one of the kinds below, and a name
# Where the kernel must leave a script the network, this has the only addresses that Python may connect to.
REACHABLE_VARIABLE = "LOCKSTEP_REACHABLE"
WRITE, REMOVE, REACH = "write", "remove", "reach"
# For each of Python's audit events: what it does, and the places of the path and of its dir_fd.
_EVENTS: dict[str, list[tuple[str, int, int | None]]] = {
    "open": [(WRITE, 0, None)],
    "os.mkdir": [(WRITE, 0, 2)],
    "os.chmod": [(WRITE, 0, 2)],
    "os.utime": [(WRITE, 0, 3)],
    "os.truncate": [(WRITE, 0, None)],
    "os.symlink": [(REMOVE, 1, 2)],
    "os.link": [(WRITE, 0, 2), (REMOVE, 1, 3)],
    "os.remove": [(REMOVE, 0, 1)],
    "os.rmdir": [(REMOVE, 0, 1)],
    "os.rename": [(WRITE, 0, 2), (REMOVE, 0, 2), (REMOVE, 1, 3)],
    "sqlite3.connect": [(WRITE, 0, None)],
    "torch.save": [(WRITE, 0, None)],
    "socket.getaddrinfo": [(REACH, 0, None)],
    "socket.connect": [(REACH, 1, None)],
}


def install(mailbox: str) -> None:
    """Start noting attempts in the folder `mailbox`, and patch renaming. This does not import torch."""
    noted: set[tuple[str, str]] = set()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        for kind, place, place_of_folder in _EVENTS[event]:
            with suppress(OSError, TypeError, ValueError):  # such as a descriptor in place of a path
                folder = -1 if place_of_folder is None else arguments[place_of_folder]
                name = _host(arguments[place]) if kind == REACH else _path(kind, arguments[place], folder)
                is_ours = name.startswith(mailbox) or "/__pycache__" in name
                if name and not is_ours and (kind, name) not in noted:
                    noted.add((kind, name))
                    with Path(mailbox, ATTEMPTS).open("a") as file:
                        file.write(json.dumps([kind, name]) + "\n")

    sys.addaudithook(on_event)
    if REACHABLE_VARIABLE in os.environ:
        sys.addaudithook(partial(_fence, os.environ[REACHABLE_VARIABLE].split()))
    once_imported("torch", lambda torch: around(torch, "save")(_save))
    for name in ("rename", "replace"):
        around(os, name)(_rename)


def _fence(reachable: list[str], event: str, arguments: tuple[Any, ...]) -> None:
    is_sending = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if is_sending and isinstance(arguments[1][0], str) and _host(arguments[1]) not in ("", *reachable):
        raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))


def _path(kind: str, given: Any, folder: int) -> str:
    """Return the real path that a call names, perhaps from the descriptor of a folder."""
    path = Path(f"/proc/self/fd/{folder}" if folder >= 0 else "", os.fsdecode(given))
    # A write follows a link, and a removal does not.
    return os.path.realpath(path) if kind == WRITE else str(Path(os.path.realpath(path.parent), path.name))


def _host(address: Any) -> str:
    """Return the other machine that an address names, or nothing."""
    host = os.fsdecode(address[0] if isinstance(address, tuple) else address)
    is_here = host in ("localhost", "0.0.0.0", "::", "::1", os.uname().nodename)
    return "" if is_here or host.startswith(("127.", "/", "\0", ".")) else host


def _save(original: Callable[..., None], obj: object, f: Any, *arguments: Any, **named: Any) -> None:
    """Raise an audit event for `torch.save`, which opens its file in C++, where Python raises none."""
    sys.audit("torch.save", f)
    original(obj, f, *arguments, **named)


def _rename(original: Callable[..., None], src: str, dst: str, **options: int) -> None:
    """Rename, or else copy: an overlay refuses to rename a real folder, or to move to another overlay."""
    try:
        original(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or options:
            raise
        source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(source)
        else:
            target.unlink(missing_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)
            source.unlink()
