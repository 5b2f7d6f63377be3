"""The arithmetic of `reduction=exact`, against Python's whole numbers."""

import functools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.errors import RunFailure
from bench.parallel.exact import mean_from_grid, to_grid


def terms_of(values, dtype=torch.float64):
    return [to_grid(torch.tensor([value], dtype=dtype), len(values), "w") for value in values]


def whole_sum(values):
    return sum(round(Fraction(value) * 2**36) for value in values)


@st.composite
def summable(draw):
    count = draw(st.integers(1, 40))
    edge = 2**17 / count - 2**-35
    values = st.floats(-edge, edge) | st.sampled_from([edge, -edge, 2**-37, 3 * 2**-37])
    return draw(st.lists(values, min_size=count, max_size=count))


@given(summable(), st.randoms(use_true_random=False))
def test_any_order_and_any_split_give_the_sum_of_whole_numbers(values, random):
    terms = terms_of(values)
    while len(terms) > 1:
        random.shuffle(terms)
        terms.append(terms.pop() + terms.pop())
    assert int(terms[0]) == whole_sum(values)
    mean = mean_from_grid(terms[0], len(values), torch.float64)
    assert mean.item() == float(Fraction(whole_sum(values), 2**36 * len(values)))


@given(st.integers(1, 5000), st.sampled_from([1, -1]))
def test_the_edge_of_the_range_is_refused_and_just_inside_it_sums_exactly(count, sign):
    limit = 2**17 / count
    with pytest.raises(RunFailure, match="gradient of w"):
        to_grid(torch.tensor([0, sign * limit, math.nan], dtype=torch.float64), count, "w")
    inside = sign * (limit - 2**-35)
    term = to_grid(torch.tensor([inside], dtype=torch.float64), count, "w")
    assert int(term.expand(count).cumsum(0)[-1]) == count * whole_sum([inside])


@given(st.integers(2, 5000))
def test_nothing_that_is_accepted_can_leave_the_exact_range(count):
    value = math.nextafter(2**17 / count, 0)
    try:
        term = to_grid(torch.tensor([value], dtype=torch.float64), count, "w")
    except RunFailure:
        assert count * whole_sum([value]) > 2**53
    else:
        assert count * int(term) <= 2**53


@given(st.lists(st.sampled_from([1.5, math.nan, math.inf, -math.inf]), min_size=1, max_size=6))
def test_nan_and_infinity_are_carried_through(values):
    total = functools.reduce(torch.add, terms_of(values, torch.float32))
    mean = mean_from_grid(total, len(values), torch.float32).item()
    assert mean == pytest.approx(sum(values) / len(values), nan_ok=True)


def test_a_tiny_negative_gradient_becomes_plain_zero():
    assert math.copysign(1, terms_of([-1e-30])[0].item()) == 1
