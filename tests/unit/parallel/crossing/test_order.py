"""The order in which chunks are sent, and what crossing the barrier saves."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.parallel.bucketed import Leg
from bench.parallel.crossing.order import Backward


def test_the_wire_takes_the_most_urgent_chunk_that_is_ready():
    # Six seconds of bytes that are ready at 1 and needed last; then one at 2, and one at the pass's end.
    backward = Backward([[2, 2, 2], [1], [1]], ready=[1, 2, 4], seconds=4)
    assert backward.seconds_per_byte(exposed=5) == 1
    assert [sent[::2] for sent in backward.schedule(1)] == [
        (0, 3),
        (1, 4),
        (2, 5),
        (0, 7),
        (0, 9),
    ]
    # The first bucket is needed 1.5 s into the next pass, so 3.5 s of the 5 stay, in a step of 2 + 4 + 5.
    assert backward.saving(1) == pytest.approx(1.5 / 11)


def test_with_clipping_the_first_legs_go_first_and_the_next_pass_waits_for_them():
    backward = Backward([[4, 4], [2]], ready=[1, 4], seconds=4, in_two_legs=True)
    first_legs = [(0, Leg.REDUCE, 3), (0, Leg.REDUCE, 5), (1, Leg.REDUCE, 6)]
    assert backward.schedule(1) == [*first_legs, (1, Leg.SHARE, 7), (0, Leg.SHARE, 9), (0, Leg.SHARE, 11)]
    # The first bucket is needed 1.5 s into the next pass, so 5.5 s of the 7 stay, in a step of 2 + 4 + 7.
    assert backward.saving(1) == pytest.approx(1.5 / 13)


@given(st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 30)), min_size=1))
def test_a_schedule_sends_each_chunk_once_it_is_ready_and_never_idles(buckets):
    chunks, ready = zip(*buckets, strict=True)
    schedule = Backward(chunks, ready, max(ready)).schedule(1)
    for bucket, sizes in enumerate(chunks):
        arrivals = [arrival for which, _, arrival in schedule if which == bucket]
        assert all(end - size >= ready[bucket] for end, size in zip(arrivals, sizes, strict=True))
    # No order ends before all that is ready at some moment or later has been sent.
    assert schedule[-1].arrival == max(
        since + sum(sum(c) for c, r in buckets if r >= since) for since in ready
    )


def test_crossing_saves_nothing_with_one_bucket_however_long_the_pass_goes_on_after_it():
    assert Backward([[100]], [0.001], 0.01).saving(seconds_per_byte=0.001) == 0
