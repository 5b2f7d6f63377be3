"""In which steps the barrier is crossed, given what the first steps showed."""

import pytest

from bench.parallel.barrier import Barrier


class Measured:
    """An engine whose successive plans show these savings. It fails if it is asked for more."""

    def __init__(self, *savings):
        self.savings = list(savings)
        self.finished = 0

    def plan(self):
        return self.savings.pop(0)

    def make_late_updates(self):
        self.finished += 1


def crossed_steps(barrier, needed=()):
    crossed = []
    for step in range(8):
        barrier.begin_step(needs_update=step in needed)
        assert barrier.was_crossed == (step - 1 in crossed)
        crossed += [step] * barrier.is_crossed
        barrier.end_step()
    return crossed


@pytest.mark.parametrize(
    ("savings", "always", "first"),
    [((0.02, 0, 0), False, 2), ((0.01, 0.3, 0), False, 3), ((0, 0, 0), True, 2)],
)
def test_once_crossing_pays_every_step_crosses_that_may(savings, always, first):
    engine = Measured(*savings)
    barrier = Barrier(engine, always)
    assert crossed_steps(barrier, needed=[5]) == [*range(first, 5), 6, 7]
    assert (barrier.steps, barrier.why_kept, engine.savings) == (7 - first, None, [])


def test_a_small_saving_keeps_the_barrier_and_is_the_reason():
    barrier = Barrier(Measured(0.01, 0.019))
    assert crossed_steps(barrier) == []
    assert barrier.why_kept == "crossing would save about 1.9% of a step"


def test_an_engine_that_cannot_cross_never_does():
    barrier = Barrier(always=True)
    assert (barrier.can_cross, crossed_steps(barrier)) == (False, [])


def test_late_updates_are_finished_once():
    engine = Measured()
    barrier = Barrier(engine)
    barrier.finish_updates()
    barrier.has_late_updates = True
    barrier.finish_updates()
    barrier.finish_updates()
    assert engine.finished == 1
