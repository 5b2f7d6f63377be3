import pytest

from bench.errors import BadInput
from bench.records.benchmark import Figure
from bench.studies.outcome import outcome_of_figures
from bench.studies.publish.quotes import by_case, with_quotes

OUTCOMES = {
    "one": outcome_of_figures([Figure("a", [1]), Figure("b", [2])], ""),
    "two": outcome_of_figures([Figure("c", [3])], ""),
}


def test_figures_of_several_cases_make_a_row_for_each():
    found = [Figure(what, [value]) for what, value in {"a: x": 1, "b: x": 2, "b: y": 3, "z": 4}.items()]
    assert by_case(outcome_of_figures(found, "").tables["figures"]).text.to_dict("list") == {
        "case": ["a", "b"],
        "x": ["1.00", "2.00"],
        "y": ["-", "3.00"],
    }


def test_a_quotation_joins_studies_and_picks_columns_and_rows():
    marker = "<!-- one+two/figures: what, figure | what != 'b' -->\n"
    table = "| what | figure |\n| --- | --: |\n| a | 1.00 |\n| c | 3.00 |\n"
    assert with_quotes(f"{marker}stale\n<!-- end --> more", OUTCOMES) == f"{marker}{table}<!-- end --> more"


def test_a_quotation_of_no_row_is_refused():
    with pytest.raises(BadInput, match="selects no row"):
        with_quotes("<!-- one/figures: what | what == 'z' -->\n<!-- end -->", OUTCOMES)
