"""A copy-on-write view of the user's folders, which a script's writes never reach. It needs no root."""

import errno
import os
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from bench.system.fork import in_child
from bench.system.namespaces import NEW_MOUNT, NEW_USER, enter, mount, unshare, unshare_user
from bench.system.patching import around

_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_NOT_FILES = (Path("/dev"), Path("/proc"), Path("/sys"))


def written_folders(script: Sequence[str]) -> list[Path]:
    """Where a script may be expected to write: the working folder, its own, and those that they or its
    arguments point to."""
    folders = {Path.cwd(), *([] if script[0] == "-m" else [Path(script[0]).resolve().parent])}
    named = [Path(word.rpartition("=")[2]) for word in script[1:]]
    named = [path for path in named if path.is_absolute() or path.parts[:1] in (("~",), ("..",))]
    for pattern in ("*", "*/*"):
        named += [path for path in Path.cwd().glob(pattern) if os.path.islink(path)]  # noqa: PTH114
    for path in named:
        with suppress(OSError, RuntimeError):
            path = path.expanduser().resolve()
            folder = next(parent for parent in (path, *path.parents) if parent.is_dir())
            is_files = folder != folder.parent and not any(map(folder.is_relative_to, _NOT_FILES))
            if is_files and os.access(folder, os.W_OK):
                folders.add(folder)
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


@contextmanager
def overlaid(folders: Sequence[Path], scratch: Path, layers: Path) -> Iterator[Callable[[], None]]:
    """Gives a function by which a child enters the view. Its writes go to `layers`, which is in `scratch`."""
    receiver, sender = socket.socketpair()
    with receiver, sender:
        in_child(lambda: socket.send_fds(sender, [b"."], _overlay(folders, scratch, layers)))
        user, mounts = socket.recv_fds(receiver, 1, 2)[1]

    def enter_view() -> None:
        working = Path.cwd()
        enter(user, NEW_USER)
        enter(mounts, NEW_MOUNT)
        os.chdir(working)

    try:
        yield enter_view
    finally:
        os.close(user)
        os.close(mounts)


def allow_renaming_folders() -> None:
    """In the script's process. An overlay refuses to rename a folder that is one of the real ones."""

    def rename(original: Callable[..., None], src: str, dst: str, **options: int) -> None:
        try:
            original(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options or not Path(src).is_dir():
                raise
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(src)

    for name in ("rename", "replace"):
        around(os, name)(rename)


def _overlay(folders: Sequence[Path], scratch: Path, layers: Path) -> list[int]:
    if Path("/") in folders:
        raise OSError(0, "the root folder cannot be overlaid")
    try:  # root would lose its rights to others' files in a user namespace
        unshare(NEW_MOUNT)
        attributes = ""
    except PermissionError:
        unshare_user(as_root=False)
        unshare(NEW_MOUNT)
        attributes = ",userxattr"
    mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)
    # An overlay hides what is mounted beneath it.
    points = {Path(partition.mountpoint) for partition in psutil.disk_partitions(all=True)}
    beneath = [point for point in points if any(folder in point.parents for folder in folders)]
    # By descriptor, since a path is soon hidden, and may hold the commas and colons of mount's options.
    opened = {
        path: f"/proc/self/fd/{os.open(path, os.O_PATH)}" for path in (*folders, *beneath, scratch, layers)
    }
    for number, folder in enumerate(sorted({*folders, *beneath})):
        if not folder.is_dir():
            mount(opened[folder], folder, flags=_BIND)
            continue
        upper, work = (Path(opened[layers], f"{kind}{number}") for kind in ("upper", "work"))
        upper.mkdir()
        upper.chmod(folder.stat().st_mode)
        work.mkdir()
        options = f"lowerdir={opened[folder]},upperdir={upper},workdir={work}{attributes}"
        mount("overlay", folder, "overlay", options=options)
    mount(opened[scratch], scratch, flags=_BIND)
    return [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]
