"""`compare`, on copies of stored records with known figures."""

import json
from statistics import median

import pandas as pd
import pytest
from reporting import run_here

from bench.report import ranking
from bench.report.collect import collect_runs
from bench.report.runs import Repeats


def speed_ratio(folder):
    with collect_runs([folder / "a"]) as a, collect_runs([folder / "b"]) as b:
        return ranking.speed_ratio(Repeats(a.runs), Repeats(b.runs))


@pytest.mark.parametrize(
    ("speeds", "status", "said"),
    [
        ([101, 97, 99, 104, 100, 102], 0, "no detectable difference"),
        ([96, 96.1, 96.2, 96.3, 96.4, 96.5], 0, "A is faster"),
        ([79, 80, 81, 80, 80, 80], 4, "0.800 ["),
        ([120, 121, 119, 122, 118, 120], 0, "B is faster"),
        ([50, 50], 2, "repeats=4"),
    ],
)
def test_the_gate_fails_only_when_b_is_detectably_slower_than_allowed(
    launches, tmp_path, speeds, status, said
):
    launches("a", [100, 99, 101, 100, 98, 102])
    launches("b", speeds, commit="later")
    found, printed = run_here("compare", "a", "b", "--threshold", "5%", cwd=tmp_path)
    assert (found, said in printed) == (status, True), printed
    assert speed_ratio(tmp_path).median == pytest.approx(median(speeds) / 100, rel=0.005)


def test_two_sweeps_are_compared_variant_by_variant(launches, tmp_path):
    for folder, speed in (("a", 100), ("b", 50)):
        launches(folder, range(100, 106))
        launches(folder, range(speed, speed + 6), backend="byteps")
    status, printed = run_here("compare", "a", "b", "--threshold", "5%", cwd=tmp_path)
    assert (status, "slower in 1 of 2" in printed) == (4, True)
    launches("a", [1], of="seed")
    status, printed = run_here("compare", "a", "b", "--threshold", "5%", cwd=tmp_path)
    assert (status, "seed=2 is only in A" in printed) == (1, True)


@pytest.mark.parametrize(("in_turns", "said"), [(True, "B is faster"), (False, "no detectable difference")])
def test_one_side_after_the_other_needs_more_evidence_than_launches_in_turns(
    launches, tmp_path, in_turns, said
):
    """Four of the 36 pairs are out of order: a chance of 2.6% for sides that are alike."""
    launches("a", [100, 101, 102, 103, 106, 107], minutes=range(0, 12, 2))
    launches("b", [104, 105, 108, 109, 110, 111], minutes=range(1, 12, 2) if in_turns else range(20, 26))
    printed = run_here("compare", "a", "b", cwd=tmp_path)[1]
    assert (said in printed, "not launched in turns" in printed) == (True, not in_turns), printed
    assert (speed_ratio(tmp_path).low > 1) == in_turns


def test_one_slow_spell_of_the_machine_is_no_regression_however_many_launches_it_holds(launches, tmp_path):
    launches("a", [100, 101, 99] * 6, minutes=range(18))
    launches("b", [80, 81, 79] * 4 + [100, 101, 99] * 2, minutes=range(18, 36))
    status, printed = run_here("compare", "a", "b", "--threshold", "0%", cwd=tmp_path)
    speed = speed_ratio(tmp_path)
    assert (status, speed.low <= 1 <= speed.high) == (0, True), printed


def edited(folder, change):
    record = json.loads((folder / "run.json").read_text())
    change(record)
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("column", "step", "answer", "cause"),
    [
        ("loss", 0, "no", "first losses"),
        ("loss", 1, "unknown", "after one update"),
        ("lr", 7, "no", "rates differ at step 7"),
        ("loss", 7, "unknown", "only the code"),
        (None, 0, "unknown", "steps.csv"),
    ],
)
def test_a_commit_that_changes_the_reference_too_does_not_pass_the_gate(
    launches, tmp_path, column, step, answer, cause
):
    launches("a", [100])
    later = launches("b", [100], commit="later")
    edited(later, lambda record: record.update(weights_sha256="0" * 64))
    steps = pd.read_csv(later / "steps.csv")
    if column:
        steps.loc[step, column] *= 1.01
    (later / "steps.csv").write_text(steps.to_csv(index=False) if column else "junk")
    status, printed = run_here("compare", "a", "b", "--threshold", "5%", cwd=tmp_path)
    (line,) = (line for line in printed.splitlines() if line.startswith("same model"))
    assert (status, line.split()[2], cause in line) == (3, f"{answer}:", True), printed
