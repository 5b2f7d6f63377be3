"""Network namespaces without root.

They live only as open descriptors of the launcher and its children, so none can be left behind.
"""

import ctypes
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BadInput
from bench.system.fork import in_child

_NEW_USER, _NEW_NET = 0x10000000, 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Namespaces:
    user: int
    networks: Sequence[int]

    def enter(self, network: int) -> None:
        """For good, and the first time only in a process with one thread."""
        if not os.path.samestat(os.fstat(self.user), Path("/proc/self/ns/user").stat()):
            _checked(_LIBC.setns(self.user, _NEW_USER))
        _checked(_LIBC.setns(self.networks[network], _NEW_NET))

    def path(self, network: int) -> str:
        return f"/proc/self/fd/{self.networks[network]}"

    def configure(self, network: int, program: str, commands: Sequence[str]) -> None:
        """Run `ip` or `tc` commands inside one."""
        search = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
        if (found := shutil.which(program, path=search)) is None:
            raise refusal(f"{program} is not installed", "Install iproute2 (on Fedora, also iproute-tc)")
        result = subprocess.run(
            [found, "-batch", "-"],
            input="\n".join(commands) + "\n",
            capture_output=True,
            text=True,
            pass_fds=[self.user, *self.networks],
            preexec_fn=lambda: self.enter(network),
        )
        if result.returncode:
            reason = result.stderr.strip().partition("\n")[0].rstrip(".")
            raise refusal(f"{program} says: {reason}", "Have root run modprobe -a veth bridge sch_tbf")


def refusal(reason: str, fix: str) -> BadInput:
    return BadInput(
        f"launcher=emulated cannot work here: {reason}. {fix}, or use launcher=local without link."
    )


@contextmanager
def new_namespaces(count: int) -> Iterator[Namespaces]:
    receiver, sender = socket.socketpair()
    with receiver, sender:
        try:
            in_child(lambda: socket.send_fds(sender, [b"."], _unshare(count)))
        except OSError as error:
            raise refusal(
                f"the kernel refuses user and network namespaces ({error.strerror})",
                "Allow them (sysctl user.max_user_namespaces; on Ubuntu, "
                "kernel.apparmor_restrict_unprivileged_userns=0; in Docker, a seccomp profile with unshare)",
            ) from error
        descriptors = socket.recv_fds(receiver, 1, count + 1)[1]
    try:
        yield Namespaces(descriptors[0], descriptors[1:])
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _unshare(count: int) -> list[int]:
    user, group = os.geteuid(), os.getegid()
    _checked(_LIBC.unshare(_NEW_USER))
    for name, content in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
        Path("/proc/self", name).write_text(content)
    descriptors = [os.open("/proc/self/ns/user", os.O_RDONLY)]
    for _ in range(count):
        _checked(_LIBC.unshare(_NEW_NET))
        descriptors.append(os.open("/proc/self/ns/net", os.O_RDONLY))
    return descriptors


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
