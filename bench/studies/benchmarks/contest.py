"""How a tuned backend is set against the faster of DDP and Horovod, each at its best bucket size.

A contest begins with a trial, in which every entrant is launched once, the rivals at each of their sizes.
The trial has `check=none` and is timed by the wall clock, so it owes nothing to the harness's stopwatch.
Each rival's best size goes on to the rounds, which are checked and timed as any run is.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median
from typing import NamedTuple

from bench import records
from bench.records.benchmark import Figure
from bench.report.runs import Run, group_by
from bench.studies.benchmarks.launching import interleaved, launched, measured, ratios, spec_of
from bench.studies.benchmarks.plain import launch_script

RIVALS = ("ddp", "horovod")
# A rival has laid out its buckets after two steps. A tuned backend has fixed its order of sending after four.
_RIVALS_FIRST_STEADY_STEP, _OUR_FIRST_STEADY_STEP = 2, 4


class Entrant(NamedTuple):
    """A backend with its bucket size, in the harness or in the plain script."""

    backend: str
    bucket_mb: float | None = None
    in_script: bool = False

    def __str__(self) -> str:
        size = f" at {self.bucket_mb:g} MiB" if self.bucket_mb else ""
        return f"{self.backend}{size}{' in a script' if self.in_script else ''}"

    @property
    def first_steady_step(self) -> int:
        return _RIVALS_FIRST_STEADY_STEP if self.backend in RIVALS else _OUR_FIRST_STEADY_STEP


@dataclass(frozen=True)
class Course:
    """What all entrants of a contest train, and on which links."""

    name: str
    keys: str
    steps: int  # of a tuned backend. A rival is steady sooner, and stops as much sooner

    def line(self, entrant: Entrant) -> str:
        """Return the overrides of an entrant's run."""
        steps = self.steps - _OUR_FIRST_STEADY_STEP + entrant.first_steady_step
        size = f" backend.bucket_mb={entrant.bucket_mb}" if entrant.bucket_mb else ""
        own = f"backend={entrant.backend}{size} steps={steps}"
        return f"launcher=emulated backend.colocate=true {self.keys} {own}"


class Heat(NamedTuple):
    """What one launch of a round gave. A script has no record."""

    seconds: float  # of its mean step
    record: records.Record | None


@dataclass(frozen=True)
class Contest:
    """The launches of a contest that has ended."""

    course: Course
    trial: Mapping[Entrant, float]  # the seconds of a step by the wall clock
    rounds: Mapping[Entrant, Sequence[Heat]]

    def seconds(self, entrant: Entrant) -> list[float]:
        return [heat.seconds for heat in self.rounds[entrant]]

    @property
    def faster_rival(self) -> Entrant:
        rivals = [one for one in self.rounds if one.backend in RIVALS and not one.in_script]
        return min(rivals, key=lambda rival: median(self.seconds(rival)))

    def figure(self, entrant: Entrant, measure: str, values: Sequence[float], form: str = ".3f") -> Figure:
        return Figure(f"{self.course.name}, {entrant}: {measure}", values, form)

    def gain(self, entrant: Entrant, target: float) -> Iterator[Figure]:
        """Yield a tuned backend's speed over the faster rival's: in the rounds, and by the wall clock."""
        case = f"{self.course.name}, {entrant}"
        in_rounds = ratios(self.seconds(self.faster_rival), self.seconds(entrant))
        yield Figure(f"{case}: over the faster rival", in_rounds, ".3f", at_least=target)
        fastest = min(seconds for one, seconds in self.trial.items() if one.backend in RIVALS)
        yield Figure(f"{case}: by the wall clock", [fastest / self.trial[entrant]], ".3f", at_least=target)

    def evidence(self) -> Iterator[Figure]:
        """Yield the steps that the gains are made of, and whether the launches were sound."""
        for entrant in dict.fromkeys([*self.trial, *self.rounds]):
            if entrant in self.rounds:
                yield self.figure(entrant, "step ms", [1000 * s for s in self.seconds(entrant)], ",.0f")
            if entrant in self.trial:
                yield self.figure(entrant, "step ms in the trial", [1000 * self.trial[entrant]], ",.0f")
        every = [heat.record for heats in self.rounds.values() for heat in heats if heat.record]
        ours = [record for record in every if record.config["backend"]["name"] not in RIVALS]
        identical = (record.verdict == records.Verdict.IDENTICAL for record in ours)
        yield Figure.counting(f"{self.course.name}, launches of ours that are identical to serial", identical)
        kept = (not record.emulation_fell_short for record in every)
        yield Figure.counting(f"{self.course.name}, launches that kept their pace and links", kept)


def hold(course: Course, entrants: Sequence[Entrant], rounds: int, with_scripts: bool = False) -> Contest:
    """Hold a contest. With `with_scripts`, the plain script joins the rounds under DDP and `bucketed`."""
    trial = {entrant: step_by_the_wall_clock(course, entrant) for entrant in entrants}
    finalists = best_sizes(trial)
    if with_scripts:
        finalists += [one._replace(in_script=True) for one in finalists if one.backend in ("ddp", "bucketed")]
    return Contest(course, trial, interleaved(lambda entrant: _heat(course, entrant), finalists, rounds))


def best_sizes(trial: Mapping[Entrant, float]) -> list[Entrant]:
    """Return each backend at the size with which its step was shortest."""
    return [min(sizes, key=trial.__getitem__) for sizes in group_by(trial, lambda entrant: entrant.backend)]


@cache  # so that a contest can take its sizes from the trial of another
def step_by_the_wall_clock(course: Course, entrant: Entrant) -> float:
    with launched(spec_of(f"{course.line(entrant)} check=none")) as run:
        return steady_step(_starts_in_trace(run), entrant.first_steady_step)


def steady_step(starts: Sequence[Sequence[float]], first: int) -> float:
    """Return the mean time from one step's start to the next one's, from step `first` on, over all ranks.

    That leaves nothing out, however the steps overlap, and no part of the last step, which ends otherwise.
    """
    steady = [of_rank[first:] for of_rank in starts]
    return fmean(measured((own[-1] - own[0]) / (len(own) - 1) if own[1:] else None) for own in steady)


def _starts_in_trace(run: Run) -> list[list[float]]:
    """Return the seconds at which each rank began each step."""
    events = json.loads((run.folder / records.TRACE).read_bytes())["traceEvents"]
    steps = [event for event in events if event["name"].startswith("step ")]
    return [[step["ts"] / 1e6 for step in of_rank] for of_rank in group_by(steps, lambda step: step["pid"])]


def _heat(course: Course, entrant: Entrant) -> Heat:
    spec = spec_of(course.line(entrant))
    if entrant.in_script:
        return Heat(steady_step(launch_script(spec), entrant.first_steady_step), None)
    with launched(spec) as run:
        return Heat(run.config.samples_per_step / measured(run.speed), run.record)
