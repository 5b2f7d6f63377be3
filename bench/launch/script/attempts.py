"""What a script tries to write or reach. Its processes note that in a file, which the launcher reads.

The sandbox does not depend on it. It tells the launcher what to prepare for, and what to tell the user.
Every Python process of the script imports this as it starts, so it imports little.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

WRITE, REMOVE, REACH = "write", "remove", "reach"
_FILE = "attempts"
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
    "torch.save": [(WRITE, 0, None)],  # inject.py raises this one, since torch opens the file in C++
    "socket.getaddrinfo": [(REACH, 0, None)],
    "socket.connect": [(REACH, 1, None)],
}


def note_attempts(mailbox: str) -> None:
    """Start noting, in the script's process."""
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
                    with Path(mailbox, _FILE).open("a") as file:
                        file.write(json.dumps([kind, name]) + "\n")

    sys.addaudithook(on_event)


def _path(kind: str, given: Any, folder: int) -> str:
    path = Path(f"/proc/self/fd/{folder}" if folder >= 0 else "", os.fsdecode(given))
    # A write follows a link, and a removal does not.
    return os.path.realpath(path) if kind == WRITE else str(Path(os.path.realpath(path.parent), path.name))


def _host(address: Any) -> str:
    """Return the other machine that an address names, or nothing."""
    host = os.fsdecode(address[0] if isinstance(address, tuple) else address)
    is_here = host in ("localhost", "0.0.0.0", "::", "::1", os.uname().nodename)
    return "" if is_here or host.startswith(("127.", "/", "\0", ".")) else host


class Attempts:
    """Reads what was noted, in the launcher."""

    def __init__(self, mailbox: Path) -> None:
        self._path, self._offset = mailbox / _FILE, 0

    def new(self) -> list[tuple[str, str]]:
        """Return the kind and the name of each attempt since the last call."""
        found = []
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                with suppress(ValueError):  # a full disk has cut it short
                    kind, name = json.loads(line)
                    found.append((kind, name))
        return found
