"""Watch a run's processes, here and on other hosts, until all are done or one goes wrong."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.errors import RunFailure
from bench.launch.blame import first_cause, why_stuck
from bench.launch.process_status import ProcessStatus
from bench.launch.processes import Crew, Process, started
from bench.system.clock import Deadline

POLL_SECONDS = 0.05
# When one process dies its peers raise, and one of them may be the first to be seen.
_SECONDS_TO_SETTLE = 0.3


class Elsewhere:
    """The run's processes that other launchers start. On one machine there are none."""

    @contextmanager
    def started(self, logs: Path) -> Iterator[None]:
        yield

    def sightings(self, closely: bool = False) -> list[ProcessStatus]:
        return []

    def lost(self) -> list[ProcessStatus]:
        """Launchers that died without a word."""
        return []


def run_processes(
    processes: Sequence[Process],
    logs: Path,
    timeout: float,
    receive: Callable[[object], None],
    elsewhere: Elsewhere = Elsewhere(),  # noqa: B008
    hosts: Sequence[tuple[str, str]] = (),
) -> None:
    """Returns when every worker has. Raises `RunFailure` naming the first that went wrong.

    `hosts` holds each host's address and name.
    """
    with elsewhere.started(logs), started(processes, logs, receive) as crew:
        try:
            seen = _watch(crew, elsewhere, timeout)
        except KeyboardInterrupt:
            # When one of a node's ranks dies, torchrun interrupts the others.
            if not (seen := elsewhere.lost()):
                raise
    if _are_done(seen):
        return
    if any(sighting.status for sighting in seen):
        raise RunFailure(first_cause(seen, logs))
    why = why_stuck(seen, [address for address, _ in hosts], [name for _, name in hosts], logs)
    raise RunFailure(f"No rank made progress for timeout={timeout:g} seconds. {why}")


def _watch(crew: Crew, elsewhere: Elsewhere, timeout: float) -> list[ProcessStatus]:
    deadline = Deadline(timeout)
    while not deadline.has_passed():
        if crew.listen(POLL_SECONDS):
            deadline = Deadline(timeout)
        seen = crew.sightings() + elsewhere.sightings()
        if _are_done(seen):
            return seen
        if any(sighting.status for sighting in seen):
            time.sleep(_SECONDS_TO_SETTLE)
            return crew.sightings() + elsewhere.sightings()
    return crew.sightings(closely=True) + elsewhere.sightings(closely=True)


def _are_done(seen: Sequence[ProcessStatus]) -> bool:
    return all(sighting.status == 0 for sighting in seen if sighting.is_worker)
