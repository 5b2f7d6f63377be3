"""Which process made a run fail or stall, as opposed to those that suffered from it."""

import re
import signal
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bench.errors import RunFailure, listed
from bench.launch.process_status import STAGES, ProcessStatus

# What torch's transports raise when the other end has gone.
OF_A_VICTIM = re.compile(
    r"connection (closed|reset)|closed by (remote )?peer|broken pipe|remote process exited|failed to recv",
    flags=re.IGNORECASE,
)
_HINTS: dict[int, str] = {
    signal.SIGKILL: ", which is also what the kernel does when memory runs out",
    signal.SIGBUS: ", which is what a full /dev/shm causes: enlarge it (docker run --shm-size=1g)",
}
_DOING = {
    "start-up": "starting",
    "data": "loading the data of step {}",
    "forward": "in the forward pass of step {}",
    "backward": "in the backward pass of step {}",
    "exchange": "in the exchange of step {}",
    "optimizer": "in the update of step {}",
    "bookkeeping": "between steps, after step {}",
    "end": "done with training",
    "network": "testing the network",
}


class ProcessFailure(RunFailure):
    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}" if advice else cause)
        self.cause = cause  # without the advice, which names logs that the caller may not keep


def blame_exit(statuses: Sequence[ProcessStatus], logs: Path) -> ProcessFailure:
    """One that died without a word comes first, and a victim last. Hosts' clocks decide only among equals."""

    def is_victim(status: ProcessStatus) -> bool:
        return bool(OF_A_VICTIM.search(status.error or ""))

    culprit, *rest = sorted((s for s in statuses if s.exitcode), key=lambda s: (is_victim(s), s.error_at))
    by_reason: dict[str, list[str]] = {}
    for status in (culprit, *(s for s in rest if s.error and not is_victim(s))):
        by_reason.setdefault(exit_reason(status), []).append(status.name)
    cause = ". Also, ".join(f"{listed(names)} {reason}" for reason, names in by_reason.items())
    log = logs / f"{culprit.name}.log"
    return ProcessFailure(f"{cause}.", f"Its log is {log}" if log.exists() else f"The logs are in {logs}")


def exit_reason(status: ProcessStatus) -> str:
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
    """`hosts` holds each host's address and name."""
    by_position: dict[tuple[int, int], list[str]] = {}
    for worker in sorted(statuses, key=lambda s: (s.step, s.stage)):
        if worker.is_worker and worker.exitcode is None and not worker.stopped:
            by_position.setdefault((worker.step, worker.stage), []).append(worker.name)
    positions = [
        f"{listed(names)} {'were' if names[1:] else 'was'} {_DOING[STAGES[stage]].format(step)}"
        for (step, stage), names in by_position.items()
    ]
    cause, advice = f"{'; '.join(positions)}." if positions else "", ""
    if stopped := [status.name for status in statuses if status.stopped]:
        cause = f"{listed(stopped)} was stopped, as by SIGSTOP, and the others waited for it: {cause}"
    elif names := [hosts[host][1] for host in _unreachable(statuses, [address for address, _ in hosts])]:
        link = f"between {listed(names)}" if names[1:] else f"to and from {names[0]}"
        cause = f"Packets {link} went unanswered. Check that link, and any firewall. {cause}"
    else:
        advice = f"If a step or the start-up takes that long, raise timeout, or else see {logs}."
        if len(positions) > 1:
            cause = f"The others waited for {listed(next(iter(by_position.values())))}: {cause}"
    return ProcessFailure(f"No rank made progress for timeout={timeout:g} seconds. {cause}", advice)


def _unreachable(statuses: Sequence[ProcessStatus], addresses: Sequence[str]) -> list[int]:
    """The hosts that most of the stalled connections have at one end."""
    known = {address: host for host, address in enumerate(addresses) if addresses.count(address) == 1}
    pairs = {frozenset((s.host, known[to])) for s in statuses for to in s.unacknowledged if to in known}
    counts = Counter(host for pair in pairs if len(pair) == 2 for host in pair)
    return sorted(host for host, count in counts.items() if count == max(counts.values()))
