"""The kernel's calls for namespaces. Most work only in a process with one thread, such as a fresh fork."""

import ctypes
import os
from pathlib import Path

NEW_MOUNT, NEW_USER, NEW_NET = 0x20000, 0x10000000, 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)


def unshare(kind: int) -> None:
    _checked(_LIBC.unshare(kind))


def unshare_user(*, as_root: bool) -> None:
    """It gives all rights over the namespaces that are made next. Only root keeps them in another program."""
    user, group = os.geteuid(), os.getegid()
    unshare(NEW_USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{0 if as_root else user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{0 if as_root else group} {group} 1")


def enter(descriptor: int, kind: int) -> None:
    if kind != NEW_USER or not os.path.samestat(os.fstat(descriptor), Path("/proc/self/ns/user").stat()):
        _checked(_LIBC.setns(descriptor, kind))


def mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = os.fsencode(source), os.fsencode(target), os.fsencode(kind)
    _checked(_LIBC.mount(*names, ctypes.c_ulong(flags), options.encode()))


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
