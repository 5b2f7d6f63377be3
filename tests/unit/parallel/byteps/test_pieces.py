"""How tensors are dealt out to BytePS's servers, and how many of their bytes may be under way."""

import itertools
from collections import Counter, deque

import pytest

from bench.parallel.byteps.pieces import Dealer
from bench.parallel.byteps.worker import Window


@pytest.mark.parametrize("length", [0, 1, 5, 511, 1500, 40_001])
def test_every_element_goes_to_one_server_and_a_round_names_none_twice(length):
    rounds = Dealer([0.5, 0, 0.3, 0.2], 4096).deal(length, 4)
    assert [n for pieces in rounds for piece in pieces for n in piece.elements] == list(range(length))
    for pieces in rounds:
        assert max(Counter(piece.server for piece in pieces).values()) == 1
        assert all(piece.elements and piece.server != 1 for piece in pieces)


@pytest.mark.parametrize("lengths", [[100_000], [3, 700, 64, 2100] * 100], ids=["large", "small"])
def test_each_server_gets_its_share(lengths):
    shares = [0.4, 0.4, 0.1, 0.1]
    dealer, dealt = Dealer(shares, 4096), [0] * 4
    for length in lengths:
        for piece in itertools.chain(*dealer.deal(length, 4)):
            dealt[piece.server] += len(piece.elements)
    assert [count / sum(lengths) for count in dealt] == pytest.approx(shares, abs=0.01)


@pytest.mark.parametrize("rate", [1e6, 1e8, 1e9])
def test_a_window_fills_a_link_of_unknown_rate_and_keeps_its_queue_short(rate):
    """The link is simulated. It carries one round at a time, and the answer takes 5 ms more."""
    size, seconds = 10_000, 0.03
    window, answers = Window(2 * size, seconds), deque()
    now = link_is_free = 0.0
    sent = 0
    while now < 1:
        while window.has_room(now):
            window.note_sent(size)
            sent += size
            link_is_free = max(link_is_free, now) + size / rate
            answers.append(link_is_free + 0.005)
        assert link_is_free - now < seconds + 2 * size / rate
        now = answers.popleft()
        window.note_answered(size, now)
    assert sent > 0.9 * rate
