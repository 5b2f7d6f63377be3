"""A copy-on-write view of all the machine's files, which becomes the root folder of a script.

Guessing where a script writes cannot be made safe, so the real files are not in its reach at all. Each mount
gets an overlay, whose changes go to a temporary folder. An overlay also cuts off the sockets and named pipes
in it, since it shows other inodes than those on which a server listens.

Without root, the kernel refuses an overlay on a folder that has a mount below it. Such a folder is rebuilt:
the view gets a new one, with an overlay for each folder in it, and a copy of each file. What can be neither
overlaid nor cheaply copied is read-only, until `Preparations` asks for a copy.
"""

import errno
import itertools
import os
import re
import shutil
import socket
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bench.errors import DISK_FULL
from bench.probe.sandbox.preparations import Layout, Preparations, mount_points
from bench.system.namespaces import change_root, has_all_users, mount
from bench.system.scratch import SHARED_MEMORY

# The flags of mount(2).
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_PROGRAMS, _REMOUNT = 0x1, 0x2, 0x4, 0x8, 0x20
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000

_DEV, _PROC, _SYS = Path("/dev"), Path("/proc"), Path("/sys")
# Disks and terminals are left out. RDMA passes a network namespace by, so it counts as the network.
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "nvidia*", "gdrdrv", "dri", "kfd", "dxg")
_NETWORK_DEVICES = ("infiniband",)
_LINKS_IN_DEV = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"} | {
    name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))
}
_SETTINGS_IN_PROC = ("sys", "sysrq-trigger", "irq", "bus", "fs")
_MOST_BYTES_COPIED = 32 * 2**20  # of files that the script is not known to write


class View:
    """Builds the view, in the first process of new mount and PID namespaces. Its changes go to `layers`."""

    def __init__(self, layers: Path, preparations: Preparations) -> None:
        mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)
        self._layers = layers
        self._preparations = preparations
        self._points = mount_points()
        self._serials = itertools.count()
        self._bytes_left = _MOST_BYTES_COPIED
        self._layout = Layout()
        self._options = ""
        self._root = self._new_folder()
        self._memory = self._new_folder()
        mount("tmpfs", self._memory, "tmpfs")

    def enter(self, shared: Path, has_network: bool) -> Layout:
        """Build the view, and make it the root. `shared` is the one real folder that can be written."""
        self._choose_layers()
        self._place(Path("/"))
        self._add_devices(_DEVICES + (_NETWORK_DEVICES if has_network else ()))
        self._add_kernel_files()
        self._hide_sockets()
        if not has_network:
            self._name_this_host()
        mount(str(shared), self._inside(shared), flags=_BIND)
        change_root(self._root)
        return self._layout

    def _choose_layers(self) -> None:
        """Find out how an overlay works here. NFS, or a container's own overlay, cannot hold its changes."""
        attributes = "" if has_all_users() else ",userxattr"
        # Without `volatile`, which is from Linux 5.10, each overlay would flush the disk as it ends.
        choices = list(itertools.product((self._layers, self._memory), (",volatile", "")))
        for number, (layers, volatile) in enumerate(choices, 1):
            self._layers = layers
            self._options = attributes + volatile
            try:
                self._mount_overlay(self._new_folder(), self._new_folder(), self._new_folder())
                return
            except OSError as error:
                if error.errno in DISK_FULL or number == len(choices):
                    raise

    def _place(self, real: Path) -> None:
        """Show a real file or folder at its place in the view, where something of its kind stands already."""
        if real in (_DEV, _PROC, _SYS):
            return
        if not os.path.isdir(real):  # noqa: PTH112 (Path.is_dir raises where access is denied)
            self._place_mounted_file(real)
        elif not os.access(real, os.X_OK):
            mount("tmpfs", self._inside(real), "tmpfs", _READ_ONLY, "mode=0")
        elif self._overlay(real):
            below = self._points_below(real)
            for point in sorted(point for point in below if below.isdisjoint(point.parents)):
                if os.path.lexists(self._inside(point)):  # a later mount may have covered it
                    self._place(point)
        elif self._points_below(real) or real in self._preparations.folders:
            self._rebuild(real)
        else:
            self._show_read_only(real)

    def _overlay(self, real: Path) -> bool:
        """Overlay a folder, with the preparations below it in place. Return whether the kernel allowed it."""
        # Shared memory stays in memory: it is faster, and CUDA can pin no other.
        upper = self._new_folder(self._memory if real == SHARED_MEMORY else None)
        for folder in sorted(f for f in self._preparations.folders if real in f.parents):
            with suppress(FileNotFoundError):
                (upper / folder.relative_to(real)).mkdir()
                _copy_rights(folder, upper / folder.relative_to(real))
        for file in (f for f in self._preparations.copies if real in f.parents):
            if self._points_below(real).isdisjoint((file, *file.parents)):
                _copy(file, upper / file.relative_to(real))
        _copy_rights(real, upper)
        try:
            self._mount_overlay(real, upper, self._inside(real))
        except OSError as error:
            if error.errno in DISK_FULL:
                raise
            return False
        self._layout.mounted.add(real)
        return True

    def _mount_overlay(self, lower: Path, upper: Path, target: Path) -> None:
        # By descriptor, since a path may hold the commas and colons that separate the options.
        opened = [os.open(path, os.O_PATH) for path in (lower, upper, self._new_folder(upper.parent))]
        try:
            folders = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}"
            mount("overlay", target, "overlay", _NO_DEVICES, folders.format(*opened) + self._options)
        finally:
            for descriptor in opened:
                os.close(descriptor)

    def _rebuild(self, real: Path) -> None:
        """Put a new folder in the place of one that cannot be overlaid, and fill it entry by entry."""
        mount(str(self._new_folder()), self._inside(real), flags=_BIND)
        self._layout.mounted.add(real)
        for entry in self._entries(real):
            target = self._inside(entry)
            try:
                mode = entry.lstat().st_mode
            except OSError:  # it is gone by now, or it is another user's FUSE mount
                continue
            if stat.S_ISLNK(mode):
                _copy(entry, target)
            elif stat.S_ISREG(mode) and not self._copy_if_wanted(entry, target):
                target.touch()
                self._show_read_only(entry)
            elif stat.S_ISDIR(mode) and entry in self._preparations.copies:
                _copy(entry, target)
            elif stat.S_ISDIR(mode):
                target.mkdir()
                with suppress(FileNotFoundError):
                    self._place(entry)
        _copy_rights(real, self._inside(real))

    def _entries(self, folder: Path) -> Iterable[Path]:
        """Return what is in a folder, or what is known to be in one that may be entered but not listed."""
        try:
            return sorted(folder.iterdir())
        except OSError:
            known = (Path.cwd(), *map(Path, (os.environ.get("HOME", "/"), *sys.path)), *self._points)
            return {part for path in known for part in (path, *path.parents) if part.parent == folder}

    def _place_mounted_file(self, real: Path) -> None:
        """Show a file that is a mount of its own, as a container's /etc/hosts is."""
        copy = self._new_folder() / "file"
        if not os.path.isfile(real):  # noqa: PTH113
            copy.touch()  # in place of a socket or a device
        elif not self._copy_if_wanted(real, copy):
            self._show_read_only(real)
            return
        mount(str(copy), self._inside(real), flags=_BIND)

    def _copy_if_wanted(self, real: Path, target: Path) -> bool:
        """Copy a file that the script is known to change, or that it could change and that is small."""
        if real not in self._preparations.copies:
            may_change = os.access(real, os.W_OK) or os.access(real.parent, os.W_OK)
            try:
                size = real.stat().st_size
            except OSError:
                return False
            if not may_change or size > self._bytes_left // 4:
                return False
            self._bytes_left -= size
        return _copy(real, target)

    def _show_read_only(self, real: Path) -> None:
        try:
            mount(str(real), self._inside(real), flags=_BIND)
        except OSError:  # only the empty place is left
            return
        _make_read_only(self._inside(real))
        self._layout.read_only.add(real)

    def _add_devices(self, patterns: Iterable[str]) -> None:
        """Make a new /dev, with only these devices, terminals of its own, and a view of shared memory."""
        devices = self._inside(_DEV)
        mount("tmpfs", devices, "tmpfs", options="mode=755")
        for match in (match for pattern in patterns for match in _DEV.glob(pattern)):
            for real in filter(Path.is_char_device, (match, *match.rglob("*"))):
                self._inside(real).parent.mkdir(parents=True, exist_ok=True)
                self._inside(real).touch()
                mount(str(real), self._inside(real), flags=_BIND)
                _make_read_only(self._inside(real))  # its mode and owner; the device itself still works
        for name, target in _LINKS_IN_DEV.items():
            (devices / name).symlink_to(target)
        (devices / "pts").mkdir()
        mount("devpts", devices / "pts", "devpts", options="newinstance,ptmxmode=666")
        self._inside(SHARED_MEMORY).mkdir()
        if SHARED_MEMORY.is_dir():
            self._place(SHARED_MEMORY)

    def _add_kernel_files(self) -> None:
        """Add /proc and /sys, with all the kernel's settings in them read-only."""
        try:
            mount("proc", self._inside(_PROC), "proc", _NO_SUID | _NO_DEVICES | _NO_PROGRAMS)
        except PermissionError:  # a container that covers parts of its /proc gets no new one
            mount(str(_PROC), self._inside(_PROC), flags=_BIND | _RECURSIVE)
        for settings in filter(Path.exists, (self._inside(_PROC / name) for name in _SETTINGS_IN_PROC)):
            mount(str(settings), settings, flags=_BIND | _RECURSIVE)
            _make_read_only(settings)
        mount(str(_SYS), self._inside(_SYS), flags=_BIND | _RECURSIVE)
        for point in self._points:
            if point.is_relative_to(_SYS) and os.path.ismount(self._inside(point)):
                _make_read_only(self._inside(point))

    def _hide_sockets(self) -> None:
        """Cover the sockets in folders without an overlay: a read-only mount does not stop a connection."""
        for name in re.findall(rb"(?m) (/.*)$", Path("/proc/net/unix").read_bytes()):
            real = Path(os.path.realpath(os.fsdecode(name)))
            if not self._layout.read_only.isdisjoint(real.parents):
                with suppress(FileNotFoundError, PermissionError):
                    mount(os.devnull, self._inside(real), flags=_BIND)
                    _make_read_only(self._inside(real))

    def _name_this_host(self) -> None:
        """Add this host to /etc/hosts. Scripts look it up to find their ranks, and no name server answers."""
        with suppress(FileNotFoundError):
            real, copy = Path("/etc/hosts").resolve(), self._new_folder() / "hosts"
            copy.write_bytes(f"127.0.1.1 {socket.gethostname()}\n".encode() + real.read_bytes())
            mount(str(copy), self._inside(real), flags=_BIND)

    def _points_below(self, folder: Path) -> set[Path]:
        start = os.path.join(folder, "")  # noqa: PTH118 (it ends in a slash)
        return {point for point in self._points if point != folder and str(point).startswith(start)}

    def _inside(self, real: Path) -> Path:
        return self._root / real.relative_to("/")

    def _new_folder(self, parent: Path | None = None) -> Path:
        folder = (parent or self._layers) / str(next(self._serials))
        folder.mkdir()
        return folder


def _make_read_only(point: Path) -> None:
    # A user namespace may not take away a restriction that the mount came with.
    kept = os.statvfs(point).f_flag & (_NO_SUID | _NO_DEVICES | _NO_PROGRAMS)
    mount("none", point, flags=_REMOUNT | _BIND | _READ_ONLY | kept)


def _copy(real: Path, target: Path) -> bool:
    """Copy a file, a link or a whole folder, and return whether it could be read."""
    try:
        if real.is_symlink():
            target.symlink_to(real.readlink())
        elif real.is_dir():
            target.mkdir()
            for entry in real.iterdir():
                _copy(entry, target / entry.name)
            _copy_rights(real, target)
        elif real.is_file():
            shutil.copyfile(real, target)
            _copy_rights(real, target)
    except OSError as error:
        if error.errno in (*DISK_FULL, errno.ENOMEM):
            raise
        return False
    return True


def _copy_rights(real: Path, copy: Path) -> None:
    """Give the copy's owner, who is the user, the rights that the user has to the real one, and its times."""
    status = real.stat()
    rights = sum(right << 6 for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(real, right))
    is_own = status.st_uid == os.geteuid()
    copy.chmod(stat.S_IMODE(status.st_mode) if is_own else status.st_mode & 0o1077 | rights)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
