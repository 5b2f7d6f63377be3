"""These parts set `bucketed` and `byteps` against DDP and Horovod on emulated links. `contest` says how."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from unittest import mock

from bench.harness.memory import MemoryMeter
from bench.harness.workloads.plan import Step
from bench.parallel import limits
from bench.records.benchmark import Figure
from bench.records.timeline import Timeline
from bench.report.runs import Run
from bench.studies.benchmarks.contest import (
    Contest,
    Course,
    Entrant,
    best_sizes,
    hold,
    step_by_the_wall_clock,
)
from bench.studies.benchmarks.launching import interleaved, launched, ratios, spec_of

_BUCKETED, _BYTEPS = Entrant("bucketed"), Entrant("byteps")
_HOSTS = 4
_GAIN, _SHARE_OF_LIMIT = 1.2, 0.97  # Either will do.
_MOST_MEMORY = 1.15


def _rivals(ddp: Sequence[float], horovod: Sequence[float]) -> list[Entrant]:
    return [*(Entrant("ddp", mb) for mb in ddp), *(Entrant("horovod", mb) for mb in horovod)]


# The first size of each is the library's default.
_FOR_LARGE_MODELS = _rivals(ddp=(25, 4, 1), horovod=(128, 4))
_FOR_A_DELAY = _rivals(ddp=(25, 4), horovod=[128])  # Smaller ones only add round trips.
_FOR_CONVNET = _rivals(ddp=(25, 0.04, 0.01), horovod=(128, 0.01))
_FOR_ONE_TENSOR = _rivals(ddp=[25], horovod=[128])


def _paced(model: str, speed: int, mbit: int, steps: int) -> Course:
    keys = f"model={model} paced=true paced_speed={speed} link={mbit}mbit nodes={_HOSTS}"
    return Course(f"{model} on {_HOSTS} hosts", keys, steps)


def crossing(rounds: int, model: str, speed: int, mbit: int, loop_steps: int) -> Iterator[Figure]:
    """Measure what crossing the barrier gains on hosts that are paced at `speed`, also in a plain script."""
    course = _paced(model, speed, mbit, loop_steps)
    contest = hold(course, [*_FOR_LARGE_MODELS, _BUCKETED, _BYTEPS], rounds, with_scripts=True)

    timeline = spec_of(course.line(_BUCKETED)).workload.timeline
    assert timeline, "a paced run has a timeline"
    least = least_step(timeline, limits.ring([1] * _HOSTS) * 8 / (mbit * 1e6) / limits.PAYLOAD_SHARE)
    allowed = [seconds / least for seconds in contest.seconds(contest.faster_rival)]
    target = min(_GAIN, math.ceil(1000 * _SHARE_OF_LIMIT * median(allowed)) / 1000)
    for ours in (_BUCKETED, _BYTEPS):
        yield from contest.gain(ours, target)
        shares = [least / seconds for seconds in contest.seconds(ours)]
        yield contest.figure(ours, "of what the timeline allows", shares, ".1%")
    yield Figure(f"{course.name}, the best order of sending in theory: over the faster rival", allowed, ".3f")
    yield from _gain_in_a_script(contest)
    yield from contest.evidence()


def _gain_in_a_script(contest: Contest) -> Iterator[Figure]:
    """Set `bucketed`'s gain over DDP in the plain script beside that in the harness, round by round."""
    ddp, ours = (one for one in contest.rounds if one.in_script)
    in_script = ratios(contest.seconds(ddp), contest.seconds(ours))
    in_harness = ratios(contest.seconds(ddp._replace(in_script=False)), contest.seconds(_BUCKETED))
    yield Figure(f"{contest.course.name}, bucketed in the harness: over DDP", in_harness, ".3f")
    yield contest.figure(ours, "over DDP", in_script)
    yield replace(contest.figure(ours, "of the harness's gain", ratios(in_script, in_harness)), at_least=0.97)


def with_delay(rounds: int, model: str, speed: int, mbit: int, loop_steps: int) -> Iterator[Figure]:
    """Repeat `crossing` on links with a delay. That favours larger buckets, so it has a trial of its own."""
    near = _paced(model, speed, mbit, loop_steps)
    course = replace(near, name=f"{near.name} with a delay of 5 ms", keys=f"{near.keys} link_delay=5ms")
    contest = hold(course, [*_FOR_A_DELAY, _BUCKETED], rounds)
    yield from contest.gain(_BUCKETED, 1.15)
    yield from contest.evidence()


def with_clipping(rounds: int, model: str, speed: int, mbit: int, loop_steps: int) -> Iterator[Figure]:
    """Repeat `crossing` with clipping. A rival clips after its exchange, so its best size is the same."""
    plain = _paced(model, speed, mbit, loop_steps)
    rivals = best_sizes({rival: step_by_the_wall_clock(plain, rival) for rival in _FOR_LARGE_MODELS})
    course = replace(plain, name=f"{plain.name} with clipping", keys=f"{plain.keys} clip=1")
    contest = hold(course, [*rivals, _BUCKETED], rounds)
    yield from contest.gain(_BUCKETED, 1.1)
    yield from contest.evidence()


def small_gradient(rounds: int, hosts: int, loop_steps: int) -> Iterator[Figure]:
    """Exchange 100 kB and compute nothing, on links where each of a ring's hops costs a delay."""
    keys = f"model=payload model.mb=0.1 link=100mbit link_delay=2ms nodes={hosts}"
    course = Course(f"100 kB on {hosts} hosts with a delay of 2 ms", keys, loop_steps)
    contest = hold(course, [*_FOR_ONE_TENSOR, _BUCKETED], rounds)
    yield from contest.gain(_BUCKETED, 2.5)
    yield from contest.evidence()


def slow_links(rounds: int, hosts: int, loop_steps: int) -> Iterator[Figure]:
    """Train convnet on links so slow that each message's headers count."""
    keys = f"model=convnet paced=true paced_speed=154 link=5mbit nodes={hosts}"
    course = Course(f"convnet on {hosts} hosts", keys, loop_steps)
    contest = hold(course, [*_FOR_CONVNET, _BUCKETED, _BYTEPS], rounds)
    yield from contest.gain(_BUCKETED, 1.05)
    yield from contest.gain(_BYTEPS, 0.95)
    yield from contest.evidence()


def peak_memory(rounds: int, model: str, dataset: str, mbit: int) -> Iterator[Figure]:
    """Set the fullest rank's peak memory beside that under DDP, on hosts that really compute.

    What training allocates is the sharper figure. Only the whole process's counts shared memory, as BytePS's.
    """
    line = f"launcher=emulated backend.colocate=true model={model} dataset={dataset} link={mbit}mbit"
    line += f" nodes={_HOSTS} check=none"
    variants = {
        "ddp": "backend=ddp steps=4",
        "bucketed with the barrier": "backend=bucketed backend.cross_barrier=false steps=4",
        "bucketed crossing it": "backend=bucketed backend.cross_barrier=true steps=6",
        "byteps crossing it": "backend=byteps backend.cross_barrier=true steps=6",
    }

    def launch(name: str) -> Run:
        with launched(spec_of(f"{line} {variants[name]}")) as run:
            return run

    # A run measures its memory in one early step, before any has crossed the barrier.
    with mock.patch.object(MemoryMeter, "before_step", _measure_from_step_2):
        runs = interleaved(launch, list(variants), rounds)
    ddp = runs.pop("ddp")
    for name, ours in runs.items():
        case = f"{model}, {name}, over DDP"
        allocated = ratios(*([run.memory["peak"] for run in side] for side in (ours, ddp)))
        yield Figure(f"{case}: peak of training", allocated, at_most=_MOST_MEMORY)
        resident = ratios(*([run.record.peak_memory_bytes for run in side] for side in (ours, ddp)))
        yield Figure(f"{case}: peak of the process", resident, at_most=_MOST_MEMORY)


def _measure_from_step_2(meter: MemoryMeter, step: Step) -> None:
    """Leave out only the first two steps, in which DDP holds its old buckets beside its new ones."""
    meter.is_due = step.index >= 2


def least_step(timeline: Timeline, seconds_per_byte: float) -> float:
    """Return the shortest step that any order of sending the gradients allows.

    From a layer's use to its next use lie its way to the loss and back, and the exchange of its gradient.
    The layers before it are ready later and needed sooner, so their exchange lies in that stretch too.
    """
    layers = sorted(timeline.layers, key=lambda layer: -layer.turn)
    return max(
        sum(later.forward + later.backward for later in layers[place:])
        + seconds_per_byte * sum(4 * math.prod(earlier.shape) for earlier in layers[: place + 1])
        for place in range(len(layers))
    )
