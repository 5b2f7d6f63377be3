"""The clock that gives a real training its seconds: its own, or that of a paced run on emulated links.

Training gives the accuracy after each number of steps, on any machine. A paced run of the same method,
model, batch and ranks gives the seconds of those steps on its links. The two are joined only if the paced
run's speed can be trusted, and if it sent what the training sent. docs/time-to-accuracy.md has the limits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np
from numpy.typing import NDArray

from bench import records
from bench.config.target import LEARNING_KEYS, LENGTH_KEYS, LINK_KEYS, PACE_KEYS, UNSTEADY_KEYS, idle_keys
from bench.errors import listed
from bench.report import speed
from bench.report.runs import MACHINE, Repeats, Run, varying_keys

Floats = NDArray[np.float64]
LOOPBACK = "loopback"
MOST_GAP_IN_BYTES = 0.1
# A training and its timing may differ in these. The accuracy does not depend on where it was reached.
_NOT_JOINED_ON = (
    *(*LEARNING_KEYS, *LENGTH_KEYS, *LINK_KEYS, *PACE_KEYS, *MACHINE, "GiB", "nodes.machines", "device"),
    *("dataset.samples", "dataset.sha256", "drop_last", "check", "expect", "profile", "backend.settings"),
)


def join_key(run: Run) -> str:
    """Return a key that a training shares with the paced runs which can time it."""
    return run.key_without(*_NOT_JOINED_ON, *idle_keys(run.backend_kind))


def link_of(run: Run) -> str:
    """Return what a run's nodes talked over, such as "10 Mbit/s" or "loopback"."""
    links = run.record.links
    if not links:
        return "cluster" if run.record.origin == "measured" else LOOPBACK

    def each(texts: Sequence[str]) -> str:
        return texts[0] if len(set(texts)) == 1 else "+".join(texts)

    unit, size = ("Gbit/s", 1e9) if min(link.bits_per_second for link in links) >= 1e9 else ("Mbit/s", 1e6)
    text = f"{each([f'{link.bits_per_second / size:g}' for link in links])} {unit}"
    if any(link.delay for link in links):
        text += f", {each([f'{1000 * link.delay:g}' for link in links])} ms"
    return f"{text}, changing" if run["link_changes"] else text


@dataclass(frozen=True)
class OwnClock:
    """The clock of the training runs themselves, which stops for checks and tests."""

    launches: Repeats  # of all seeds
    strays: Sequence[Run] = ()  # paced runs that fit no training, of which one may have been meant for these

    @cached_property
    def caveat(self) -> str:
        """Return why its seconds may not be set against another's. A seed that diverged has none."""
        sound = [run for run in self.launches.runs if run.record.status != records.Status.DIVERGED]
        caveat = Repeats(sound).caveat if sound else ""
        return "" if caveat == "not timed" else caveat  # the readings count every step, timed or not

    @property
    def how(self) -> str:
        run = self.launches.first
        text = f"The seconds are the training's own, {_where(run)}."
        stray = next((paced for paced in self.strays if paced.backend == run.backend), None)
        if not stray:
            return text
        ignored = {*_NOT_JOINED_ON, *idle_keys(run.backend_kind)}
        keys = varying_keys([one.fields | one.inputs for one in (run, stray)])
        apart = [
            key.removesuffix(".name") for key in keys if ignored.isdisjoint([key, key.partition(".")[0]])
        ]
        return f"{text} The paced run of {run.backend} was not joined, since it differs in {listed(apart)}."

    def seconds(self, trained: Run) -> Floats:
        """Return the seconds to each of a seed's readings, as the median over that seed's launches."""
        launches = [run.record.readings for run in self.launches.runs if run["seed"] == trained["seed"]]
        return np.array(
            [
                median(readings[number].seconds for readings in launches if number < len(readings))
                for number in range(len(trained.record.readings))
            ]
        )


@dataclass(frozen=True)
class PacedClock:
    """The clock of one config's paced launches, carried over to the steps of real trainings."""

    launches: Repeats
    trained: Sequence[Run]

    @cached_property
    def caveat(self) -> str:
        """Return why the join is refused, or "" if it holds."""
        paced = self.launches
        unsteady = [key for key in UNSTEADY_KEYS if paced.first[key]]
        if unsteady:
            return f"not joined: {unsteady[0]} leaves the paced run no one speed"
        if paced.caveat:
            return f"not joined: in the paced run, {paced.caveat}"
        if any(run.timed_steps() is None for run in paced.runs):
            return f"not joined: the paced run's {records.STEPS} cannot be read"
        return self._gap_in_bytes()

    @property
    def how(self) -> str:
        run = self.launches.first
        if self.caveat:
            return f"There is no time, as training and timing were {self.caveat}."
        pace = f" at {run['paced_speed']:,g} samples/s a rank" if run["paced_speed"] else ""
        unchecked = (
            "" if self._are_bytes_counted else ", whose bytes could not be held against the training's"
        )
        return (
            "Real training gave the steps to each accuracy, and a run of the same method, paced"
            f"{pace} {_where(run)}, gave their seconds{unchecked}."
        )

    def seconds(self, trained: Run) -> Floats:
        """Return the seconds to each of a seed's readings, as the median over the paced launches."""
        steps = np.array([reading.updates for reading in trained.record.readings], dtype=int)
        if self.caveat:
            return np.full(len(steps), np.nan)
        return np.asarray(np.median([_seconds_to(run, steps) for run in self.launches.runs], axis=0))

    @property
    def _are_bytes_counted(self) -> bool:
        return all(any(map(_bytes_a_step, runs)) for runs in (self.launches.runs, self.trained))

    def _gap_in_bytes(self) -> str:
        """Return a refusal if the stand-in's gradients made the method send more or less than real ones."""
        if not self._are_bytes_counted:
            is_needed = _is_opaque(self.launches.first)
            return "not joined: the method's bytes were not counted, or it sent none" if is_needed else ""
        paced = np.median([sent for sent in map(_bytes_a_step, self.launches.runs) if sent], axis=0)
        for run in self.trained:
            real = _bytes_a_step(run) if run.record.status == records.Status.OK else None
            most = 1 + MOST_GAP_IN_BYTES
            if real and (paced[0] > most * real[1] or real[0] > most * paced[1]):
                times = median(one.memory["sent"] or 0 for one in self.launches.runs) / (
                    run.memory["sent"] or 1
                )
                return f"not joined: the paced run sent {times:.2f} times the training's bytes a step"
        return ""


Clock = OwnClock | PacedClock


def _where(run: Run) -> str:
    places = {"local": "on one machine's loopback", "emulated": "on emulated links"}
    return places.get(run.record.origin, "on real hosts")


def _is_opaque(run: Run) -> bool:
    """Return whether it is under the user's own lossy backend, of whose ways nothing is known."""
    return run.may_drift and records.is_own_backend(run.record.config["backend"])


def _seconds_to(paced: Run, steps: NDArray[np.int_]) -> Floats:
    """Return how long the paced run would take for each of these numbers of steps.

    Its warm-up counts as it went, since a backend may not yet compress there. So do all steps of the user's
    lossy backend, which may change its ways. Each further step counts at the run's lasting speed.
    """
    record, rows, timed = paced.record, paced.steps, paced.timed_steps()
    assert timed is not None  # or the join was refused
    own = np.minimum(steps, len(rows) if _is_opaque(paced) else int(rows["timed"].argmax()))
    clock = np.concatenate([[0.0], rows["seconds"].cumsum()])[own]
    cycle = speed.find_cycle(record, rows, timed)
    if not cycle:
        lasting = speed.lasting_mean(record, rows, timed, "seconds") or np.nan
        return np.asarray(clock + (steps - own) * lasting)
    # A rare exchange is charged only once it has happened.
    heavy = cycle.heavy_before(steps) - cycle.heavy_before(own)
    of_heavy, of_light = (float(part["seconds"].mean()) for part in (cycle.heavy, cycle.light))
    return np.asarray(clock + heavy * of_heavy + (steps - own - heavy) * of_light)


def _bytes_a_step(run: Run) -> tuple[float, float] | None:
    """Return the least and the most that a step would send in a long run, or None if nothing was counted.

    The two differ where the exchange is rare, since a run seldom holds a whole number of its periods.
    """
    sent, timed = run.memory["sent"], run.timed_steps()
    if not sent:
        return None
    cycle = None if timed is None else speed.find_cycle(run.record, run.steps, timed)
    if run.backend_kind == "local_sgd":
        period = run["backend.period"]
    else:
        period = cycle.period if cycle and run.may_drift else 1
    periods = run.record.steps / period
    return sent * periods / float(np.ceil(periods)), sent * periods / max(1.0, float(np.floor(periods)))
