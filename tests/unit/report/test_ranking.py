"""Backends are ranked by samples over time, by one rule everywhere, and never by a disturbed speed."""

import pytest
from reporting import edit, run_here

from bench.records import read_steps
from bench.report.collect import collect_runs
from bench.report.columns import sweep_table
from bench.report.runs import DISTURBED
from bench.report.sections import Sections


def rows_of(folder, table="runs"):
    with collect_runs([folder]) as found:
        return {row["backend"]: row for row in Sections(found).tables()[table].rows}


def against_the_first(folder):
    with collect_runs([folder]) as found:
        return sweep_table(sorted(found.runs, key=lambda run: run.record.started))["against the first"]


def test_the_quickest_median_step_does_not_win_the_ranking_the_efficiency_or_the_comparison(
    launches, tmp_path
):
    for number in range(4):
        launches("in/a", [1000 + number], minutes=[2 * number])
        folder = launches("in/b", [1213 + number], backend="bucketed", minutes=[2 * number + 1])
        edit(folder, sustained_samples_per_second=624 + number)
    launches("in/serial", [1000] * 4, of="serial", minutes=[30] * 4)
    rows = rows_of(tmp_path / "in")
    assert (rows["ddp"]["place"], rows["bucketed"]["place"]) == ("1 of 2", "2 of 2")
    assert rows_of(tmp_path / "in", "scaling")["bucketed"]["efficiency"].median == pytest.approx(625.5 / 2000)
    assert against_the_first(tmp_path / "in")[1].median == pytest.approx(625.5 / 1001.5, rel=1e-3)
    assert "A is faster: B runs 0.62" in run_here("compare", "in/a", "in/b", cwd=tmp_path)[1]


@pytest.mark.parametrize(
    ("first", "second", "is_faster"),
    [
        ([100, 130, 80], [125, 155, 118], False),  # it wins every round, and yet the launches overlap
        ([100, 110, 80], [125, 155, 118], True),
        ([100, 101, 102, 103, 106, 107], [104, 105, 108, 109, 110, 111], True),
        ([100, 102, 104, 106, 108, 110], [101, 103, 105, 107, 109, 111], False),
    ],
)
def test_the_sweep_the_report_and_compare_give_one_answer(launches, tmp_path, first, second, is_faster):
    launches("in/a", first, minutes=range(0, 2 * len(first), 2))
    launches("in/b", second, backend="bucketed", minutes=range(1, 2 * len(first), 2))
    assert (against_the_first(tmp_path / "in")[1] != "no detectable difference") == is_faster
    assert rows_of(tmp_path / "in")["ddp"]["place"] == ("2 of 2" if is_faster else "1 of 2")
    if len(first) > 3:  # with fewer, compare asks for more
        assert ("B is faster" in run_here("compare", "in/a", "in/b", cwd=tmp_path)[1]) == is_faster


def test_an_early_records_disturbed_speed_is_neither_ranked_nor_compared(launches, tmp_path):
    launches("in/a", [100, 101, 102, 103])
    folder = launches("in/b", [200, 201, 202, 50], backend="bucketed", minutes=[1] * 4)
    edit(folder, disturbance=None)
    read_steps(folder).assign(seconds=0.091, cpu_wait=0.074).to_csv(folder / "steps.csv", index=False)
    assert rows_of(tmp_path / "in")["bucketed"]["place"] == f"none: {DISTURBED}"
    assert against_the_first(tmp_path / "in")[1] == f"not ranked: {DISTURBED}"
    status, printed = run_here("compare", "in/a", "in/b", "--threshold", "5%", cwd=tmp_path)
    assert (status, "not compared, since other programs" in printed) == (1, True), printed
