"""A launcher's temporary folder.

The launcher holds a lock on the folder, which the kernel releases when it dies. So the next launcher can tell
a folder that SIGKILL left behind, and removes it.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "lockstep-run-"
_LEFT_IN_SHARED_MEMORY = "shared-memory"  # the file in which `also_remove` lists its patterns
# BytePS and a loader's workers bind Unix sockets in the folder, and their paths end at 108 bytes.
_LONGEST_PARENT = 45


@contextmanager
def scratch_folder(*, for_sockets: bool = True) -> Iterator[Path]:
    """Give a new folder in TMPDIR, or in /tmp if it is for sockets and TMPDIR's path is too long for them."""
    parent = Path(tempfile.gettempdir())
    if for_sockets and len(bytes(parent)) > _LONGEST_PARENT:
        parent = Path("/tmp")
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(other):
            if other.lstat().st_uid == os.geteuid() and not other.is_symlink():
                _remove(other)
    # It gets its name only once it is locked, so that no other launcher takes it for abandoned.
    unnamed = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent))
    with _locked(unnamed):
        folder = unnamed.rename(unnamed.with_name(unnamed.name[1:]))
        try:
            yield folder
        finally:
            _remove(folder)


def also_remove(folder: Path, pattern: str) -> None:
    """Have the files in /dev/shm that match `pattern` go with `folder`."""
    with (folder / _LEFT_IN_SHARED_MEMORY).open("a") as patterns:
        print(pattern, file=patterns)


def remove_tree(folder: Path) -> None:
    """Remove a folder with all that is in it, also where a mode forbids it, as an overlay's own do."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove(folder: Path) -> None:
    with suppress(OSError):
        for pattern in (folder / _LEFT_IN_SHARED_MEMORY).read_text().split():
            for path in SHARED_MEMORY.glob(pattern):
                path.unlink(missing_ok=True)
    remove_tree(folder)
