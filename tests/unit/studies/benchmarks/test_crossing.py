import pytest

from bench.records.timeline import Layer, Timeline
from bench.studies.benchmarks.crossing import least_step


@pytest.mark.parametrize(("seconds_per_byte", "least"), [(0, 9), (0.01, 6 + 0.4 + 4)])
def test_the_least_step_is_the_longest_way_from_a_layers_use_to_its_next(seconds_per_byte, least):
    """The first layer waits for all the compute and its 40 bytes, the last for its own and all 440."""
    layers = (Layer("first", (10,), 1, 2, 1), Layer("last", (100,), 2, 4, 0))
    assert least_step(Timeline(1, layers, 0), seconds_per_byte) == pytest.approx(least)
