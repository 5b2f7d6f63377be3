"""What kind of work a command line asks for."""

import json

import pytest

from bench.config.request import Kind, Request
from bench.errors import BadInput


@pytest.fixture
def request_of(tmp_path):
    """The request for an experiment with these lines."""

    def request_of(lines, *typed):
        (tmp_path / "experiment").mkdir(exist_ok=True)
        content = {"experiment": {"name": "mine", "quick": lines}}
        (tmp_path / "experiment/mine.yaml").write_text(json.dumps(content))
        return Request.of(["experiment=mine", *typed], False, tmp_path)

    return request_of


def test_a_study_makes_each_run_once_and_typed_keys_win(request_of):
    request = request_of(["seed=1,2 steps=5", "seed=2 steps=9"], "steps=3").resolved()
    assert request.kind == Kind.STUDY
    assert [(config.seed, config.steps) for config in request.configs] == [(1, 3), (2, 3)]


def test_each_line_of_a_benchmark_has_its_own_repeats_unless_they_are_typed(request_of):
    lines = ["repeats=3 -- startup help", "-- report"]
    request = request_of(lines)
    assert request.kind == Kind.BENCHMARK
    assert [(v.config.repeats, v.varied) for v in request.variants] == [
        (3, ("startup", "help")),
        (1, ("report",)),
    ]
    assert [config.repeats for config in request_of(lines, "repeats=2").configs] == [2, 2]
    with pytest.raises(BadInput, match="Leave seed out"):
        request_of(lines, "seed=1")
    with pytest.raises(BadInput, match="names no part"):
        request_of([*lines, "seed=1"])
