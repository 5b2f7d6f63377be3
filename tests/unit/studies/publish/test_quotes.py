import re

import pandas as pd
import pytest

from bench.errors import BadInput
from bench.records.benchmark import Figure
from bench.studies.faults import Deviation
from bench.studies.outcome import outcome_of_figures
from bench.studies.publish.quotes import by_case, on_faults, on_first_try, with_quotes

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


def test_a_mistake_counts_as_named_only_with_its_expected_cause_in_every_run():
    found = {
        "sum_not_mean": ["gradient_scale", "gradient_scale"],
        "divide_twice": ["gradient_scale", "unexplained"],
        "dropped_rank": ["not_reduced"],
        "skip_reduce": [None],
        "none": [None],
        "double_reduce": [None],
    }
    table = pd.DataFrame(
        {"fault": fault, "cause": cause, "curve at 10%": Deviation(None)}
        for fault, causes in found.items()
        for cause in causes
    )
    line = on_faults(table, table.drop_duplicates("fault"))
    assert re.findall(r"\d+", line) == ["1", "4", "6", "10", "4"]


def test_a_cases_row_names_each_of_its_targets_once():
    values = {"a: x": 1, "a: y": 1, "b: x": 1, "b: y": 3}
    found = [Figure(what, [value], at_most=2) for what, value in values.items()] + [Figure("c: x", [9])]
    assert by_case(outcome_of_figures(found, "").tables["figures"])["target"] == [
        "at most 2: met",
        "at most 2: met; at most 2: MISSED",
        None,
    ]


def test_the_headline_of_check_is_its_first_try_with_every_miss():
    mended_on = pd.Series(["right", "right", "unchecked"])
    text = on_first_try(pd.Series(["right", "unchecked", "crash", "unchecked"]), mended_on)
    assert "on 1 of 4 scripts" in text
    assert text.endswith("seen (crash: 1, unchecked: 2). Of the 3 that it was mended on, it gets 2.")
    assert "seen. Of" in on_first_try(pd.Series(["right"]), mended_on)
