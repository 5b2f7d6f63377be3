"""The forms of a table."""

import json

from bench.report.latex import to_latex
from bench.report.statistics import estimate
from bench.report.table import (
    Table,
    format_speed,
    from_csv,
    print_table,
    to_csv,
    to_json,
    to_markdown,
)


def test_every_format_is_made_from_the_same_raw_values(capsys):
    rows = [
        {"name": "-1", "speed": estimate([1000, 1250.5, 3000]), "error": -0.018, "unused": None},
        {"name": "2", "speed": estimate([0.5]), "error": None},
    ]
    table = Table(rows, {"speed": format_speed, "error": "+.1%"})
    assert table.numeric_columns == {"speed", "error", "unused"}  # by the values, not by how they look
    assert json.loads(to_json(table)) == [
        {
            "name": "-1",
            "speed": 1250.5,
            "speed low": 1000,
            "speed high": 3000,
            "error": -0.018,
            "unused": None,
        },
        {"name": "2", "speed": 0.5, "speed low": None, "speed high": None, "error": None, "unused": None},
    ]
    assert to_csv(table).splitlines()[1:] == ["'-1,1250.5,1000,3000,-0.018,", "2,0.5,,,,"]
    assert to_csv(table, formatted=True).splitlines()[1] == """'-1,"1,250 [1,000, 3,000]",-1.8%,-"""
    printed = table.without_empty_columns()
    assert to_markdown(printed).splitlines()[1::2] == ["| --- | --: | --: |", "| 2 | 0.500 | - |"]
    assert r"2 & 0.500 & - \\" in to_latex(printed)
    print_table(printed)
    assert capsys.readouterr().out.split()[-3:] == ["2", "0.500", "-"]


def test_a_printed_table_reads_back_as_the_text_that_it_had():
    rows = [{"what": text, "figure": "-3%"} for text in ("=1+1", "a;+b", "'quoted', too", "007")]
    assert from_csv(to_csv(Table(rows), formatted=True)).rows == rows
