"""When a check needs a further launch, on made-up evidence."""

import pytest
from made_up_evidence import judged, mix, step


def rescaled(factors):
    """Both sides multiply their gradient by a factor, after the backward pass."""
    for number, factor in enumerate(factors):
        ranks, twin = step(number, given=(factor / 2,) * 2, due=(factor / 2,) * 2)
        twin.gradients.local = [mix([1 / factor], [twin.gradients.delivered])]
        yield ranks, twin


@pytest.mark.parametrize(
    ("factors", "is_hidden"),
    [([1, 1], False), ([1 / 3, 1 / 3], False), ([0.2, 1, 0.3], False), ([0.2, 0.3], True), ([0.2], True)],
)
def test_only_a_factor_that_varies_and_is_never_one_calls_for_an_unclipped_launch(factors, is_hidden):
    spot = judged(rescaled(factors)).blind_spot()
    assert (spot is not None and spot.unclipped) == is_hidden


def test_clipping_that_a_short_type_blurs_is_found_in_float32():
    first = judged([step(0, roundoff=2.0**-8)])
    first.look_behind(first.blind_spot(), judged(rescaled([0.200, 0.201])))
    assert first.blind_spot().unclipped
    first.look_behind(first.blind_spot(), judged(rescaled([0.200, 0.201])))
    assert (first.blind_spot(), first.verdict()) == (None, "equivalent")


def test_a_launch_that_kept_a_short_type_does_not_earn_a_pass():
    first, further = (judged([step(0, roundoff=2.0**-8)]) for _ in range(2))
    first.look_behind(first.blind_spot(), further)
    assert first.verdict() == "unchecked"
