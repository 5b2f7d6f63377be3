import pytest

from bench.config.hydra_config import single
from bench.config.request import Request
from bench.errors import BadInput
from bench.studies.publish import results
from bench.studies.registry import STUDIES

# One of each kind runs by default.
NAMES = [
    name if name in ("equivalence", "idle") else pytest.param(name, marks=pytest.mark.exhaustive)
    for name in STUDIES
]


@pytest.mark.parametrize("study", NAMES)
def test_make_results_gives_every_study_a_size_that_it_has(study):
    for size in (None, "quick", "medium", "full"):
        config = single(results.arguments_for(study, size), None).config
        assert getattr(config.experiment, config.size)


def test_make_bench_refuses_an_unknown_name_before_it_runs_any():
    with pytest.raises(BadInput, match="Did you mean experiment=overhead"):
        results.run_benchmarks(["idle", "overhed"])


@pytest.mark.parametrize(
    ("study", "kept"), [("exact", ["steps=2", "device=cpu"]), ("scripts", ["device=cpu"]), ("idle", [])]
)
def test_make_results_gives_a_study_only_the_overrides_that_it_takes(study, kept):
    assert results.overrides_for(study, ["steps=2", "device=cpu"]) == kept
    assert Request.of([f"experiment={study}", *kept], False, None).variants
