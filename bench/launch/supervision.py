"""Watch a run's processes, here and on other hosts, until all are done or one goes wrong."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from bench.launch.blame import blame_exit, blame_stall
from bench.launch.cluster.member import Follower
from bench.launch.cluster.messages import Start
from bench.launch.cluster.remote import RemoteProcesses
from bench.launch.process_status import ProcessStatus
from bench.launch.processes import LocalProcesses, Process, started
from bench.system.clock import Deadline

_POLL_SECONDS = 0.05
# When one process dies the others raise, and one of them may be the first to be seen.
_SECONDS_TO_SETTLE = 0.3


def run_processes(
    processes: Sequence[Process],
    logs: Path,
    timeout: float,
    receive: Callable[[object], None],
    remote_starts: Mapping[Follower, Start] | None = None,
    hosts: Sequence[tuple[str, str]] = (),
) -> None:
    """Returns when every worker has. Raises `ProcessFailure` naming the first that went wrong.

    `hosts` holds each host's address and name.
    """
    logs.mkdir(exist_ok=True)
    remote = RemoteProcesses(remote_starts or {}, logs)
    with remote.started(), started(processes, logs, receive) as local:
        try:
            statuses = _watch(local, remote, timeout)
        except KeyboardInterrupt:
            # When one of a node's ranks dies, torchrun interrupts the others.
            if remote_starts:
                time.sleep(2 * _POLL_SECONDS)
            if not (statuses := remote.dead_launchers()):
                raise
    if _are_done(statuses):
        return
    if any(status.exitcode for status in statuses):
        raise blame_exit(statuses, logs)
    raise blame_stall(statuses, hosts, timeout, logs)


def _watch(local: LocalProcesses, remote: RemoteProcesses, timeout: float) -> list[ProcessStatus]:
    deadline = Deadline(timeout)
    while not deadline.has_passed():
        if local.poll(_POLL_SECONDS):
            deadline = Deadline(timeout)
        statuses = local.statuses() + remote.statuses()
        if _are_done(statuses):
            return statuses
        if any(status.exitcode for status in statuses):
            time.sleep(_SECONDS_TO_SETTLE)
            return local.statuses() + remote.statuses()
    return local.statuses(detailed=True) + remote.statuses(detailed=True)


def _are_done(statuses: Sequence[ProcessStatus]) -> bool:
    return all(status.exitcode == 0 for status in statuses if status.is_worker)
