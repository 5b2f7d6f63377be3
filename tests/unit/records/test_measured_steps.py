"""A CSV file of measured steps, however untidy."""

import pytest
from predicting import STEPS, csv_of

from bench.errors import BadInput
from bench.records.predictions import JobSize, Measurement, read_measurements


@pytest.mark.parametrize(
    "text",
    [
        csv_of(STEPS, ";").replace(".", ","),
        csv_of(STEPS, "\t"),
        csv_of(STEPS, ", ").replace("batch_size", "Batch Size") + "\n\n,,,\n",
        "sep=,\nOur runs\n"
        + "\n".join(f'note,"{line.replace(",", chr(34) + "," + chr(34))}"' for line in csv_of(STEPS).split()),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(text):
    assert read_measurements(text, "it") == [Measurement(JobSize(*row[:3]), row[3] / 1000) for row in STEPS]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('2,2,32,"1,250"', "thousands"),
        ("2,2,32,12,5", "more cells"),
        ("2,2,32,", "above 0"),
        ("2,2,32,150ms", "no unit"),
        ("4,1,32,150", "all nodes together"),
        ("2.5,4,32,150", "whole number"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, cause):
    with pytest.raises(BadInput, match=f"line 6.*{cause}"):
        read_measurements(f"{csv_of(STEPS)}\n{row}", "it")


def test_a_point_between_semicolons_may_mark_thousands():
    with pytest.raises(BadInput, match=r"line 3.*thousands"):
        read_measurements(csv_of([(1, 1, 32, 982), (2, 2, 32, "1.231")], ";"), "it")
    assert (
        read_measurements(csv_of([(1, 1, 32, 9.5), (2, 2, 32, "1.231")], ";"), "it")[1].seconds
        == 1.231 / 1000
    )


def test_the_cell_that_marks_thousands_is_the_one_blamed():
    with pytest.raises(BadInput, match=r"line 6 has step_ms=1,254\.5"):
        read_measurements(f'{csv_of(STEPS)}\n8,8,32,"1,254.5"', "it")


@pytest.mark.parametrize("error", ["#REF!", "#N/A", "#DIV/0!", "#NV", "####"])
def test_a_spreadsheets_error_is_no_comment(error):
    for row in (f"{error},64,64,900", ",".join([error] * 4)):
        with pytest.raises(BadInput, match=f"line 6 has nodes='{error}'"):
            read_measurements(f"{csv_of(STEPS)}\n{row}", "it")


def test_comments_are_left_out_and_labels_are_not():
    steps = read_measurements(csv_of(STEPS), "it")
    assert read_measurements(f"{csv_of(STEPS)}\n#8,8,32,9\n# 8,8,32,9\n#on A100s, in May", "it") == steps
    header, *rows = csv_of(STEPS).split("\n")
    labelled = "\n".join([f"run,{header}", *(f"#{number},{row}" for number, row in enumerate(rows))])
    assert read_measurements(labelled, "it") == steps
    with pytest.raises(BadInput, match=r"line 3.*may or may not be a comment"):
        read_measurements(labelled.replace("#0", "first"), "it")
