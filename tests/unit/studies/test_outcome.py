import pytest

from bench.records.benchmark import BenchmarkRecord, Figure
from bench.studies.outcome import describe_figure, outcome_of_figures


def test_a_benchmarks_values_are_kept_and_give_its_table(tmp_path):
    found = [Figure("a ratio", [1.5, 1.25, 2]), Figure.counting("named", [True, False, True], at_least=0.95)]
    BenchmarkRecord("About", {}, found).write(tmp_path / "one.json")
    outcome = outcome_of_figures(BenchmarkRecord.read(tmp_path / "one.json").figures, "About")
    assert outcome.tables["figures"].rows == [
        {"what": "a ratio", "rounds": 3, "figure": "1.50 [1.25, 2.00]", "target": None},
        {"what": "named", "rounds": None, "figure": "2 of 3", "target": "at least 0.95: MISSED"},
    ]
    assert describe_figure(found[1]).endswith("target at least 0.95: MISSED")


@pytest.mark.parametrize(
    ("target", "holds", "said"),
    [
        ({"at_most": 2}, True, "at most 2: met, within the interval"),
        ({"at_most": 1.5}, False, "at most 1.5: MISSED, within the interval"),
        ({"at_most": 0}, False, "at most 0: MISSED"),
        ({"at_least": 1}, True, "at least 1: met"),
        ({"at_least": 9}, False, "at least 9: MISSED"),
    ],
)
def test_a_target_is_a_claim_about_the_median(target, holds, said):
    (claim,) = outcome_of_figures([Figure("x", [1, 2, 9], ".0f", **target)], "").claims
    assert (claim.holds, claim.text) == (holds, f"x: 2 [1, 9], target {said}")
