import pytest

from bench.errors import RunFailure
from bench.studies.benchmarks.contest import Contest, Course, Entrant, Heat, best_sizes, steady_step

OURS = Entrant("bucketed")
TRIAL = {
    Entrant("ddp", 25): 9,
    Entrant("ddp", 4): 6,
    Entrant("horovod", 1): 5,
    Entrant("horovod", 8): 7,
    OURS: 4,
}


def test_each_rival_goes_on_at_its_best_size():
    assert best_sizes(TRIAL) == [Entrant("ddp", 4), Entrant("horovod", 1), OURS]


def test_a_gain_is_over_the_rival_that_is_faster_by_the_same_clock():
    """Horovod wins the trial and one round, and DDP the median. A script is no rival, however fast."""
    seconds = {
        Entrant("ddp", 4): [6, 6, 9],
        Entrant("horovod", 1): [1, 7, 7],
        Entrant("ddp", 4, in_script=True): [1, 1, 1],
        OURS: [3, 4, 3],
    }
    rounds = {entrant: [Heat(step, None) for step in steps] for entrant, steps in seconds.items()}
    in_rounds, by_the_clock = Contest(Course("work", "", 8), TRIAL, rounds).gain(OURS, 1.3)
    assert (in_rounds.values, in_rounds.at_least) == ([2, 1.5, 3], 1.3)
    assert (by_the_clock.values, by_the_clock.at_least) == ([1.25], 1.3)


def test_the_wall_clock_counts_all_the_time_between_the_steady_steps_starts():
    assert steady_step([[0, 50, 51, 56], [0, 60, 62, 64]], 1) == (3 + 2) / 2
    with pytest.raises(RunFailure, match="too short"):
        steady_step([[0, 50]], 1)
