"""Works out what a view of the files must be given beforehand, so that the script's writes succeed in it.

An overlay copies a file, and the folders above it, when it is first changed. In a user namespace that fails
with EOVERFLOW if any of them has another owner or group, since those have no id there. So they are copied
before the overlay is mounted. Which ones matter shows only when the script writes, and it is then launched
again. None of this is needed for safety: a write that is not prepared for fails, and changes nothing.
"""

import itertools
import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from bench.system.namespaces import has_all_users, may_mount

# A script that writes to one file in a folder is likely to write to its neighbours.
_MOST_NEIGHBOURS, _MOST_BYTES_OF_NEIGHBOURS = 2000, 32 * 2**20


@dataclass
class Layout:
    """Where a view has mounts, by the real path that each one shows."""

    mounted: set[Path] = field(default_factory=set)  # these are writable
    read_only: set[Path] = field(default_factory=set)


class Preparations:
    """The folders that a view makes beforehand, and the files or whole folders that it copies."""

    def __init__(self) -> None:
        self.folders: set[Path] = set()  # with each, all those above it
        self.copies: set[Path] = set()
        self._has_all_owners = may_mount() and has_all_users()

    def allow_writing(self, path: Path, layout: Layout) -> bool:
        """Prepare for a change to `path`, or for its creation. Return whether `layout` stood in the way."""
        real = next(part for part in (path, *path.parents) if os.path.lexists(part))
        return os.access(real, os.W_OK) and self._allow(real, layout)

    def allow_removing(self, path: Path, layout: Layout) -> bool:
        """Do likewise for the removal of `path`. What is a mount only in the view cannot be removed."""
        is_pinned = path in layout.mounted or path in layout.read_only
        may_copy = is_pinned and path not in self.copies and os.access(path.parent, os.W_OK)
        if may_copy and not any(point.is_relative_to(path) for point in mount_points()):
            self._add(path, is_copied=True)
            return True
        return self.allow_writing(path.parent, layout)

    def allow_writing_in(self, folder: Path) -> None:
        """Prepare for new files in a folder."""
        if not self._has_all_owners:
            self._add(folder.resolve(), is_copied=False)

    def allow_writing_below(self, folder: Path) -> None:
        """Prepare a folder, and as much of what is in it as is cheap."""
        if self._has_all_owners:
            return
        self._add(folder, is_copied=False)
        bytes_left = _MOST_BYTES_OF_NEIGHBOURS
        for path, status in itertools.islice(_nearest_first(folder), _MOST_NEIGHBOURS):
            if not (self._is_foreign(path) and os.access(path, os.W_OK)):
                continue
            if stat.S_ISDIR(status.st_mode):
                self._add(path, is_copied=False)
            elif stat.S_ISREG(status.st_mode) and status.st_size <= bytes_left // 4:
                bytes_left -= status.st_size
                self._add(path, is_copied=True)

    def _allow(self, real: Path, layout: Layout) -> bool:
        """Prepare for a change to a path that exists. Return whether anything new was needed."""
        is_folder = real.is_dir()
        if not (is_folder or real.is_file()) or not self._is_blocked(real, layout):
            return False
        if is_folder and real in self.folders:
            return False
        needs_copy = not is_folder and (self._is_foreign(real) or real in layout.read_only)
        self._add(real if is_folder or needs_copy else real.parent, needs_copy)
        self.allow_writing_below(real if is_folder else real.parent)
        return True

    def _is_blocked(self, real: Path, layout: Layout) -> bool:
        """Return whether anything between a path and its mount is read-only, or foreign and unprepared."""
        for part in (real, *real.parents):
            if part in layout.mounted or part in self.copies:
                return False
            if part in layout.read_only or (part not in self.folders and self._is_foreign(part)):
                return True
        return False

    def _add(self, path: Path, is_copied: bool) -> None:
        self.folders.update(path.parents)
        (self.copies if is_copied else self.folders).add(path)

    def _is_foreign(self, path: Path) -> bool:
        """Return whether its owner or its group has no id in the sandbox."""
        with suppress(OSError):
            status = path.lstat()
            return not self._has_all_owners and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
        return False


def mount_points() -> set[Path]:
    """Return every path at which something is mounted."""

    def unescaped(name: bytes) -> bytes:
        return re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), name)

    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return {Path(os.fsdecode(unescaped(line.split(b" ")[4]))) for line in lines}


def _nearest_first(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield all that is below a folder, breadth first."""
    waiting = deque([folder])
    while waiting:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                yield Path(entry), entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry))
