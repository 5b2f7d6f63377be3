"""Which process made a run fail or stall, as opposed to those that suffered from it."""

import re
import signal
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bench.errors import listed
from bench.launch.process_status import STAGES, ProcessStatus

# What torch's transports raise when a peer has gone.
_OF_A_VICTIM = re.compile(
    r"connection (closed|reset)|closed by (remote )?peer|broken pipe|remote process exited|failed to recv",
    flags=re.IGNORECASE,
)
_HINTS = {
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
}


def first_cause(seen: Sequence[ProcessStatus], logs: Path) -> str:
    """One that died without a word comes first, and a victim last. Hosts' clocks decide only among equals."""

    def is_victim(sighting: ProcessStatus) -> bool:
        return bool(_OF_A_VICTIM.search(sighting.error or ""))

    culprit, *rest = sorted((s for s in seen if s.status), key=lambda s: (is_victim(s), s.error_at))
    alike: dict[str, list[str]] = {}
    for sighting in (culprit, *(s for s in rest if s.error and not is_victim(s))):
        alike.setdefault(_fate(sighting), []).append(sighting.name)
    fates = ". Also, ".join(f"{listed(names)} {fate}" for fate, names in alike.items())
    log = logs / f"{culprit.name}.log"
    return f"{fates}. " + (f"Its log is {log}" if log.exists() else f"The logs are in {logs}")


def _fate(sighting: ProcessStatus) -> str:
    status = sighting.status or 0
    if sighting.error:
        return f"failed: {sighting.error.rstrip('.')}"
    if status > 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}{_HINTS.get(-status, '')}"  # type: ignore[call-overload]


def why_stuck(
    seen: Sequence[ProcessStatus], addresses: Sequence[str], hosts: Sequence[str], logs: Path
) -> str:
    """`addresses` and `hosts` give each host's address and name."""
    places: dict[tuple[int, int], list[str]] = {}
    for worker in sorted(seen, key=lambda s: (s.step, s.stage)):
        if worker.is_worker and worker.status is None and not worker.stopped:
            places.setdefault((worker.step, worker.stage), []).append(worker.name)
    doings = [
        f"{listed(names)} {'were' if names[1:] else 'was'} {_DOING[STAGES[stage]].format(step)}"
        for (step, stage), names in places.items()
    ]
    where = f"{'; '.join(doings)}." if doings else ""
    if stopped := [sighting.name for sighting in seen if sighting.stopped]:
        return f"{listed(stopped)} was stopped, as by SIGSTOP, and the others waited for it: {where}"
    if cut := _cut_off(seen, addresses):
        names = [hosts[host] for host in cut]
        link = f"between {listed(names)}" if names[1:] else f"to and from {names[0]}"
        return f"Packets {link} went unanswered. Check that link, and any firewall. {where}"
    advice = f"If a step or the start-up takes that long, raise timeout, or else see {logs}."
    if len(doings) > 1:
        return f"The others waited for {listed(next(iter(places.values())))}: {where} {advice}"
    return f"{where} {advice}"


def _cut_off(seen: Sequence[ProcessStatus], addresses: Sequence[str]) -> list[int]:
    """The hosts that most of the unanswered connections have at one end."""
    known = {address: host for host, address in enumerate(addresses) if addresses.count(address) == 1}
    pairs = {frozenset((s.host, known[peer])) for s in seen for peer in s.unanswered if peer in known}
    counts = Counter(host for pair in pairs if len(pair) == 2 for host in pair)
    return sorted(host for host, count in counts.items() if count == max(counts.values()))
