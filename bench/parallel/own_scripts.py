"""Serves a script that is written for Horovod or BytePS itself, as their launchers would, on one machine.

Its ranks have been started with torchrun's variables. When they call `init`, each works out the library's own
variables from those, and rank 0 starts what the job needs: Horovod's store, or BytePS's scheduler and server.
Whoever has started the ranks must end those with them, as a sandbox does.
"""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from numbers import Number
from pathlib import Path
from typing import Any

from bench.parallel.building.builder import LibraryBuild
from bench.parallel.byteps.builder import Build
from bench.parallel.byteps.runtime import Runtime
from bench.parallel.horovod.builder import HorovodBuild
from bench.parallel.horovod.runtime import HorovodRuntime
from bench.parallel.services import Topology
from bench.parallel.staging import stage_through_host
from bench.system.patching import Wrapper, around, once_imported, patched
from bench.system.processes import LOOPBACK, at_exit, is_ending_with_error
from bench.system.scratch import SHARED_MEMORY

_POLL_SECONDS = 0.02
# At its default of 1 ms, Horovod is never idle, and ranks that wait for each other would seem to be at work.
_CYCLE_MILLISECONDS = 20
_HOROVOD_OPERATIONS = (
    *("allreduce", "allgather", "broadcast", "alltoall", "reducescatter"),
    *("grouped_allreduce", "grouped_allgather", "grouped_reducescatter"),
)


def build_of(package: str) -> LibraryBuild:
    """Return the build that a script gets for `horovod` or `byteps`."""
    return HorovodBuild() if package == "horovod" else Build()


def provide(package: str, folder: str | None) -> bool:
    """Make the package importable from its build's `folder`, by default the cache's. Say if that exists."""
    build = Path(folder) if folder else build_of(package).folder
    if not build.exists():
        return False
    sys.path.insert(0, str(build))
    if package == "horovod":
        once_imported("horovod.runner", lambda runner: around(runner, "run")(_run_here))
        once_imported("horovod.torch.mpi_ops", _serve_horovod)
        once_imported(
            "horovod.torch", lambda horovod: setattr(horovod, "__getattr__", _left_out_of_the_build)
        )
    else:
        once_imported("byteps.torch.ops", lambda operations: _serve_byteps(operations, build))
        once_imported("byteps.torch", lambda bps: around(bps, "broadcast_optimizer_state")(_with_numbers))
    return True


def _place() -> tuple[Topology, int]:
    """Return the job of which this process is a rank, and that rank."""
    scratch = Path(tempfile.gettempdir())
    hosts = (0,) * int(os.environ["WORLD_SIZE"])
    topology = Topology("lo", (LOOPBACK,), hosts, (0,), int(os.environ["MASTER_PORT"]), scratch, scratch, ())
    return topology, int(os.environ["RANK"])


# Horovod.


def _serve_horovod(operations: Any) -> None:
    stage_through_host(operations, (f"_{name}_async" for name in _HOROVOD_OPERATIONS), works_in_place=False)

    @around(operations, "init")
    def _(original: Wrapper, *arguments: Any, **named: Any) -> Any:
        topology, rank = _place()
        os.environ.update(HorovodRuntime().worker_environment(topology, rank))
        os.environ["HOROVOD_CYCLE_TIME"] = str(_CYCLE_MILLISECONDS)
        address = LOOPBACK, topology.free_port
        if rank == 0 and not _is_listening(address):
            http = import_module("horovod.runner.http.http_server")
            server = http.RendezvousHTTPServer(address, http.RendezvousHandler, verbose=False)
            threading.Thread(target=server.serve_forever, daemon=True).start()
        while not _is_listening(address):  # Horovod itself would give up within two seconds
            time.sleep(_POLL_SECONDS)
        return original(*arguments, **named)


def _left_out_of_the_build(name: str) -> Any:
    """Return what our patches keep `horovod.torch` from importing, once a script asks for it."""
    if name == "SyncBatchNorm":
        return import_module("horovod.torch.sync_batch_norm").SyncBatchNorm
    reason = ", since Lockstep's build has no elastic training" if name == "elastic" else ""
    raise AttributeError(f"module 'horovod.torch' has no attribute '{name}'{reason}")


def _is_listening(address: tuple[str, int]) -> bool:
    with socket.socket() as caller:
        return caller.connect_ex(address) == 0


def _run_here(
    _: Wrapper,
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *_hosts: Any,
    **_options: Any,
) -> list[Any]:
    """Take the place of `horovod.run`, which would start ranks by ssh. This process is one already."""
    return [func(*args, **kwargs or {})]


# BytePS. Each rank is a worker of its own, with the local rank 0.


def _serve_byteps(operations: Any, build: Path) -> None:
    stage_through_host(operations, ("_do_push_pull_async", "_do_push_pull_group_sync"), works_in_place=True)
    runtime = Runtime(tuned=False)
    shut_down = operations.shutdown

    @around(operations, "init")
    def _(original: Wrapper, *arguments: Any, **named: Any) -> Any:
        topology, rank = _place()
        os.environ.update(runtime.worker_environment(topology, rank))
        Path(os.environ["BYTEPS_SOCKET_PATH"]).mkdir(exist_ok=True)
        for service in runtime.services(topology) if rank == 0 else ():
            variables = {**os.environ, **service.environment, "PYTHONPATH": str(build)}
            subprocess.Popen(service.command, env=variables, stdin=subprocess.DEVNULL)
        result = original(lazy=False)
        # It would wait for the other ranks before anybody had heard that this one has ended.
        atexit.unregister(shut_down)
        at_exit(lambda: os._exit(1) if is_ending_with_error() else shut_down())
        return result

    @around(operations, "synchronize")
    def _(original: Wrapper, handle: int) -> Any:
        # No other process opens a worker's buffers, and their files would outlast one that is killed.
        for buffer in SHARED_MEMORY.glob(runtime.shared_memory(_place()[0])):
            buffer.unlink(missing_ok=True)
        return original(handle)


def _with_numbers(original: Wrapper, optimizer: Any, *arguments: Any, **named: Any) -> Any:
    """Keep options such as `foreach=None` from BytePS, which is older than they are and fails on them."""

    def state_dict(whole: Wrapper) -> dict[str, Any]:
        state: dict[str, Any] = whole()
        state["param_groups"] = [
            {
                key: value
                for key, value in group.items()
                if key == "params" or isinstance(value, Number | tuple)
            }
            for group in state["param_groups"]
        ]
        return state

    with patched(optimizer, "state_dict", state_dict):
        return original(optimizer, *arguments, **named)
