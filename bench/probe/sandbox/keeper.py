"""Makes the namespaces that give a script its own files, network and processes. They need no root.

A keeper is the first process in them. It builds the view of the files, hands the namespaces to the launcher,
and waits. When it ends, as it does if the launcher dies, the kernel kills every process that is in them.
"""

import fcntl
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from bench.errors import RunFailure
from bench.probe.sandbox.preparations import Layout, Preparations
from bench.probe.sandbox.view import View
from bench.system import namespaces
from bench.system.namespaces import NEW_IPC, NEW_MOUNT, NEW_NET, NEW_PID, NEW_USER
from bench.system.processes import die_with_parent, signal_on_parent_death
from bench.system.signals import STOP_SIGNALS, stop_signals_deferred

# In the order in which they are entered.
_KINDS = {"user": NEW_USER, "net": NEW_NET, "ipc": NEW_IPC, "pid": NEW_PID, "mnt": NEW_MOUNT}
# What root keeps: its rights over files, users and signals, low ports, locked memory, priorities and limits.
# It loses those to mount, to make device files, and to change the network, the clock or the kernel.
_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 10, 14, 23, 24)
_SECONDS_TO_END = 30


class Sandbox:
    """The launcher's hold on a sandbox: the descriptors of its namespaces, and a socket to its keeper."""

    def __init__(self, descriptors: dict[str, int], layout: Layout, keeper: socket.socket) -> None:
        self.layout = layout
        self._descriptors = descriptors
        self._keeper = keeper
        self._outer_pids: dict[int, int] = {}

    def enter(self) -> None:
        """Move in. Only a child can join a PID namespace, so this returns in one, and the caller waits."""
        working = Path.cwd()
        for name, descriptor in self._descriptors.items():
            namespaces.enter(descriptor, _KINDS[name])
        child = os.fork()
        if child:
            _end_as(child)
        os.chdir(working)
        _reopen_inherited_files()
        namespaces.limit_capabilities(_CAPABILITIES)

    def outer_pid(self, pid: int) -> int | None:
        """Return the launcher's id for the process that has this id in the sandbox, if there is one."""
        if pid not in self._outer_pids:
            namespace = os.fstat(self._descriptors["pid"])
            for outer in psutil.pids():
                with suppress(OSError):
                    if os.path.samestat(Path(f"/proc/{outer}/ns/pid").stat(), namespace):
                        ids = Path(f"/proc/{outer}/status").read_bytes().partition(b"NSpid:")[2]
                        self._outer_pids[int(ids.splitlines()[0].split()[-1])] = outer
        return self._outer_pids.get(pid)

    def end(self) -> None:
        """Kill all that is in it, and wait until it is gone."""
        with stop_signals_deferred(), suppress(OSError):
            self._keeper.shutdown(socket.SHUT_WR)
            self._keeper.settimeout(_SECONDS_TO_END)
            self._keeper.recv(1)  # the other end stays open until the keeper's parent has reaped it


@contextmanager
def sandboxed(shared: Path, layers: Path, preparations: Preparations, has_network: bool) -> Iterator[Sandbox]:
    """Make a sandbox, or raise `OSError` if the kernel allows none.

    `shared` is the one real folder that can be written in it. All other writes go to `layers`.
    """
    # A shared TMPDIR may hand down its own group, which would have no id in the sandbox.
    os.chown(layers, -1, os.getegid())
    layers.chmod(0o700)
    ours, theirs = socket.socketpair()

    def start_keeper() -> None:
        """Fork the keeper from a helper, since only a child can be the first of a new PID namespace."""
        die_with_parent()
        os.setsid()
        for stop in STOP_SIGNALS:
            signal.signal(stop, signal.SIG_DFL)
        _close_all_but(theirs.fileno())
        try:
            if not namespaces.may_mount():  # root would lose its rights to others' files in a user namespace
                namespaces.unshare_user(as_root=False)
            namespaces.unshare(NEW_PID)
            keeper = os.fork()
            if keeper:
                os.waitpid(keeper, 0)
            else:
                _keep(theirs, shared, layers, preparations, has_network)
        except Exception as error:
            theirs.sendall(b"." + pickle.dumps(error))
        finally:
            os._exit(0)

    helper = multiprocessing.get_context("fork").Process(target=start_keeper)
    descriptors: list[int] = []
    with ours:
        try:
            with theirs, stop_signals_deferred():
                helper.start()
            answered, descriptors, *_ = socket.recv_fds(ours, 1, len(_KINDS))
            if not answered:
                raise RunFailure("a helper process was killed, perhaps because memory ran out")
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            with ours.makefile("rb") as answer:
                layout = pickle.load(answer)
            if isinstance(layout, Exception):
                raise layout
            sandbox = Sandbox(dict(zip(_kinds(has_network), descriptors, strict=True)), layout, ours)
            try:
                yield sandbox
            finally:
                sandbox.end()
        finally:
            with stop_signals_deferred():
                for descriptor in descriptors:
                    os.close(descriptor)
                if helper.pid:
                    helper.kill()
                    helper.join()


def _kinds(has_network: bool) -> list[str]:
    return [name for name in _KINDS if name != "net" or not has_network]


def _keep(
    launcher: socket.socket, shared: Path, layers: Path, preparations: Preparations, has_network: bool
) -> None:
    """Be the keeper: make the other namespaces, send them to the launcher, and wait until it hangs up."""
    signal_on_parent_death()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps the orphans that this process adopts
    namespaces.unshare(NEW_MOUNT | NEW_IPC)
    layout = View(layers, preparations).enter(shared, has_network)
    if not has_network:
        namespaces.unshare(NEW_NET)
        namespaces.bring_loopback_up()
    descriptors = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in _kinds(has_network)]
    socket.send_fds(launcher, [b"."], descriptors)
    launcher.sendall(pickle.dumps(layout))
    launcher.recv(1)


def _end_as(child: int) -> NoReturn:
    """Wait for a child, and end with its exit status or by its signal."""
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _close_all_but(kept: int) -> None:
    """Let go of the launcher's files, locks and pipes. Their numbers stay taken, as Python expects."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(_open_descriptors()) - {kept, null}:
        os.dup2(null, descriptor)


def _reopen_inherited_files() -> None:
    """Replace each descriptor that the shell opened, as with `3>>losses.txt`. It would lead past the view."""
    for descriptor in filter(os.get_inheritable, _open_descriptors()):
        if descriptor > 2:
            os.dup2(_opened_in_view(descriptor), descriptor)


def _opened_in_view(descriptor: int) -> int:
    """Open the view's version of a file or a folder. For anything else, such as a socket, open /dev/null."""
    with suppress(OSError):
        if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFREG, stat.S_IFDIR):
            path = Path(f"/proc/self/fd/{descriptor}").readlink()
            in_view = os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL))
            os.lseek(in_view, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            return in_view
    return os.open(os.devnull, os.O_RDWR)


def _open_descriptors() -> list[int]:
    listed = [int(path.name) for path in Path("/proc/self/fd").iterdir()]
    # One of them served the listing itself.
    return [descriptor for descriptor in listed if os.path.lexists(f"/proc/self/fd/{descriptor}")]
