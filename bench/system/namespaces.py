"""The kernel's calls for namespaces. Most work only in a process with one thread, such as a fresh fork."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Collection
from pathlib import Path

NEW_MOUNT = 0x20000
NEW_IPC = 0x8000000
NEW_USER = 0x10000000
NEW_PID = 0x20000000
NEW_NET = 0x40000000
_CAP_SYS_ADMIN = 21
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITIES_VERSION = 0x20080522
_MNT_DETACH = 2
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
_LIBC = ctypes.CDLL(None, use_errno=True)


def unshare(kind: int) -> None:
    _checked(_LIBC.unshare(kind))


def unshare_user(*, as_root: bool) -> None:
    """Enter a new user namespace, which gives all rights over the namespaces that are made next.

    A program that is started afterwards keeps those rights only with `as_root`.
    """
    user, group = os.geteuid(), os.getegid()
    unshare(NEW_USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{0 if as_root else user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{0 if as_root else group} {group} 1")


def enter(descriptor: int, kind: int) -> None:
    """Join an open namespace. The user namespace that this process is in already cannot be joined."""
    if kind != NEW_USER or not os.path.samestat(os.fstat(descriptor), Path("/proc/self/ns/user").stat()):
        _checked(_LIBC.setns(descriptor, kind))


def bring_loopback_up() -> None:
    """Switch on the loopback interface, which in a new network namespace is off."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = os.fsencode(source), os.fsencode(target), os.fsencode(kind)
    _checked(_LIBC.mount(*names, ctypes.c_ulong(flags), options.encode()))


def change_root(root: Path) -> None:
    """Make a mount the root of this mount namespace, and take all that is outside it away."""
    os.chdir(root)
    _checked(_LIBC.pivot_root(b".", b"."))
    _checked(_LIBC.umount2(b".", _MNT_DETACH))
    os.chdir("/")


def may_mount() -> bool:
    """Return whether this process can make namespaces without making a user namespace first."""
    capabilities = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    return bool(int(capabilities, 16) >> _CAP_SYS_ADMIN & 1)


def has_all_users() -> bool:
    """Return whether every owner of a file has an id here, as it has outside any user namespace."""
    mapping = Path("/proc/self/uid_map")
    return not mapping.exists() or mapping.read_text().split() == ["0", "0", str(2**32 - 1)]


def limit_capabilities(kept: Collection[int]) -> None:
    """Let no program that this process starts have any other capability, even as root or through sudo."""
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    for capability in set(range(last + 1)).difference(kept):
        _checked(_LIBC.prctl(_PR_CAPBSET_DROP, *map(ctypes.c_ulong, (capability, 0, 0, 0))))
    # The kernel gives the effective, permitted and inheritable set in two halves. The inheritable set is
    # cleared, since it would get round the limit above.
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()
    _checked(_LIBC.capget(header, sets))
    sets[2] = sets[5] = 0
    _checked(_LIBC.capset(header, sets))
    _checked(_LIBC.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
