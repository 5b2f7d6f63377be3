"""The order in which chunks are sent, and what crossing the barrier saves."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.parallel.crossing.order import Backward


def test_the_wire_takes_the_most_urgent_chunk_that_is_ready():
    # Six seconds of bytes that are ready at 1 and needed last; then one at 2, and one at the pass's end.
    backward = Backward([[2, 2, 2], [1], [1]], ready=[1, 2, 4], seconds=4)
    assert backward.seconds_per_byte(exposed=5) == 1
    assert backward.schedule(1) == [(0, 3), (1, 4), (2, 5), (0, 7), (0, 9)]
    # The first bucket is needed 1.5 s into the next pass, so 3.5 s of the 5 stay, in a step of 2 + 4 + 5.
    assert backward.saving(1) == pytest.approx(1.5 / 11)


@given(st.lists(st.tuples(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 30)), min_size=1))
def test_a_schedule_sends_each_chunk_once_it_is_ready_and_never_idles(buckets):
    chunks, ready = zip(*buckets, strict=True)
    schedule = Backward(chunks, ready, max(ready)).schedule(1)
    for bucket, sizes in enumerate(chunks):
        arrivals = [arrival for which, arrival in schedule if which == bucket]
        assert all(end - size >= ready[bucket] for end, size in zip(arrivals, sizes, strict=True))
    # No order ends before all that is ready at some moment or later has been sent.
    assert schedule[-1][1] == max(since + sum(sum(c) for c, r in buckets if r >= since) for since in ready)
