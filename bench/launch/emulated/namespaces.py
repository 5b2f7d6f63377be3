"""Network namespaces without root.

They live only as open descriptors of the launcher and its children, so none can be left behind.
"""

import os
import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bench.errors import BadInput
from bench.system.fork import in_child
from bench.system.namespaces import NEW_NET, NEW_USER, enter, unshare, unshare_user


@dataclass(frozen=True)
class Namespaces:
    user: int
    networks: Sequence[int]

    def enter(self, network: int) -> None:
        """For good, and the first time only in a process with one thread."""
        enter(self.user, NEW_USER)
        enter(self.networks[network], NEW_NET)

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
    unshare_user(as_root=True)
    descriptors = [os.open("/proc/self/ns/user", os.O_RDONLY)]
    for _ in range(count):
        unshare(NEW_NET)
        descriptors.append(os.open("/proc/self/ns/net", os.O_RDONLY))
    return descriptors
