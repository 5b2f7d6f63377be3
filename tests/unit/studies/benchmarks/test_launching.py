import itertools

import pytest

from bench.errors import RunFailure
from bench.studies.benchmarks.launching import interleaved, ratios


def test_each_round_starts_one_variant_later():
    clock = itertools.count()
    found = interleaved(lambda variant: next(clock), "abc", 3)
    assert found == {"a": [0, 5, 7], "b": [1, 3, 8], "c": [2, 4, 6]}


def test_ratios_are_taken_round_by_round_and_only_of_what_was_measured():
    assert ratios([2, 30], [1, 10]) == [2, 3]
    with pytest.raises(RunFailure, match="too short"):
        ratios([2, None], [None, 10])
