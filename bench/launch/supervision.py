"""Watches a run's processes, here and on other hosts, and names the one that makes it fail or stall.

When one process dies or hangs, the others lose their connections or wait for it. The error must name the
cause and not those victims, so the statuses of all processes are weighed together.
"""

import re
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.errors import RunFailure, listed
from bench.launch.log import log_files
from bench.launch.processes import ACTIVITIES, STAGES, LocalProcesses, Process, ProcessStatus, started
from bench.system.processes import Deadline

# Returns the statuses of the processes on a cluster's other hosts, in detail if its argument is true.
RemoteStatuses = Callable[[bool], list[ProcessStatus]]

_POLL_SECONDS = 0.05
# When one process dies the others raise, and one of them may be the first to be seen.
_SECONDS_TO_SETTLE = 0.3
# What torch's transports, ours and Horovod raise when the other end has gone.
_LOST_PEER = re.compile(
    r"connection (closed|reset)|closed by (remote )?peer|broken pipe|remote process exited|failed to recv"
    r"|Horovod has been shut down|The exchange with rank \d+ failed",
    flags=re.IGNORECASE,
)
_HINTS: dict[int, str] = {
    signal.SIGKILL: ", which is also what the kernel does when memory runs out",
    signal.SIGBUS: ", which is what a full /dev/shm causes: enlarge it (docker run --shm-size=1g)",
}


class ProcessFailure(RunFailure):
    """A process failed or stalled. `cause` leaves out the advice, which names logs that may not be kept."""

    def __init__(self, cause: str, advice: str = "", culprit: ProcessStatus | None = None) -> None:
        super().__init__(f"{cause} {advice}" if advice else cause)
        self.cause = cause
        self.advice = advice
        self.culprit = culprit


def run_processes(
    processes: Sequence[Process],
    logs: Path,
    timeout: float,
    receive: Callable[[object], None],
    hosts: Sequence[tuple[str, str]] = (),
    remote: RemoteStatuses = lambda detailed: [],
) -> None:
    """Run the processes until every worker has returned, or raise `ProcessFailure`.

    They have stalled once no worker here has sent a message for `timeout` seconds. `hosts` holds each host's
    address and name.
    """
    logs.mkdir(exist_ok=True)
    with started(processes, log_files(logs), receive) as local:
        statuses = _watch(local, remote, timeout)
    if _are_done(statuses):
        return
    if any(status.exitcode for status in statuses):
        raise blame_exit(statuses, logs)
    raise blame_stall(statuses, hosts, timeout, logs)


def _watch(local: LocalProcesses, remote: RemoteStatuses, timeout: float) -> list[ProcessStatus]:
    """Wait until all workers are done, a process fails, or the time is up. Return the statuses then."""
    deadline = Deadline(timeout)
    while not deadline.has_passed():
        if local.poll(_POLL_SECONDS):
            deadline = Deadline(timeout)
        statuses = local.statuses() + remote(False)
        if _are_done(statuses):
            return statuses
        if any(status.exitcode for status in statuses):
            time.sleep(_SECONDS_TO_SETTLE)
            return local.statuses() + remote(False)
    return local.statuses(detailed=True) + remote(True)


def _are_done(statuses: Sequence[ProcessStatus]) -> bool:
    return all(status.exitcode == 0 for status in statuses if status.is_worker)


def is_victim(status: ProcessStatus) -> bool:
    """Return whether a process failed only because it lost its connection to another."""
    return bool(_LOST_PEER.search(status.error or ""))


def blame_exit(statuses: Sequence[ProcessStatus], logs: Path) -> ProcessFailure:
    """Name the process that failed first, and any others that had errors of their own.

    One that died without a word comes first, and a victim last. The hosts' clocks decide only among equals.
    """
    culprit, *rest = sorted((s for s in statuses if s.exitcode), key=lambda s: (is_victim(s), s.error_at))
    by_reason: dict[str, list[str]] = {}
    for status in (culprit, *(s for s in rest if s.error and not is_victim(s))):
        by_reason.setdefault(exit_reason(status), []).append(status.name)
    cause = ". Also, ".join(f"{listed(names)} {reason}" for reason, names in by_reason.items())
    log = logs / f"{culprit.name}.log"
    advice = f"Its log is {log}" if log.exists() else f"The logs are in {logs}"
    return ProcessFailure(f"{cause}.", advice, culprit)


def exit_reason(status: ProcessStatus) -> str:
    """Return how a process ended, as the words that follow its name."""
    code = status.exitcode or 0
    if status.error:
        return f"failed: {status.error.rstrip('.')}"
    if code > 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}{_HINTS.get(-code, '')}"


def blame_stall(
    statuses: Sequence[ProcessStatus], hosts: Sequence[tuple[str, str]], timeout: float, logs: Path
) -> ProcessFailure:
    """Say where each worker stood. Blame a stopped process, a dead link, or else the workers that lag."""
    by_position: dict[tuple[int, int], list[str]] = {}
    for worker in sorted(statuses, key=lambda s: (s.step, s.stage)):
        if worker.is_worker and worker.exitcode is None and not worker.stopped:
            by_position.setdefault((worker.step, worker.stage), []).append(worker.name)
    positions = [
        f"{listed(names)} {'were' if names[1:] else 'was'} {ACTIVITIES[STAGES[stage]].format(step)}"
        for (step, stage), names in by_position.items()
    ]
    stopped = [status.name for status in statuses if status.stopped]
    cut_off = _unreachable(statuses, hosts)
    cause = f"{'; '.join(positions)}." if positions else ""
    advice = ""
    if stopped:
        cause = f"{listed(stopped)} was stopped, as by SIGSTOP, and the others waited for it: {cause}"
    elif cut_off:
        link = f"between {listed(cut_off)}" if cut_off[1:] else f"to and from {cut_off[0]}"
        cause = f"Packets {link} went unanswered. Check that link, and any firewall. {cause}"
    else:
        advice = f"If a step or the start-up takes that long, raise timeout, or else see {logs}."
        if len(positions) > 1:
            cause = f"The others waited for {listed(by_position[min(by_position)])}: {cause}"
    return ProcessFailure(f"No rank made progress for timeout={timeout:g} seconds. {cause}", advice)


def _unreachable(statuses: Sequence[ProcessStatus], hosts: Sequence[tuple[str, str]]) -> list[str]:
    """Return the names of the hosts that most of the stalled connections have at one end."""
    addresses = [address for address, _ in hosts]
    known = {address: host for host, address in enumerate(addresses) if addresses.count(address) == 1}
    pairs = {frozenset((s.host, known[to])) for s in statuses for to in s.unacknowledged if to in known}
    counts = Counter(host for pair in pairs if len(pair) == 2 for host in pair)
    return [hosts[host][1] for host, count in sorted(counts.items()) if count == max(counts.values())]
