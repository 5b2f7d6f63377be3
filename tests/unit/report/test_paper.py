"""The table for a paper. tests/integration/report/test_latex.py compiles it."""

import csv
import json

import pytest
from made_up_methods import Trainings
from reporting import run_here

from bench.records import Status, Verdict
from bench.report.collect import Collection
from bench.report.paper.choice import paper_files
from bench.report.sections import Sections


@pytest.fixture
def made_up(tmp_path):
    return Trainings(tmp_path / "in")


def files_of(made_up, columns=""):
    return paper_files(Sections(Collection(made_up.runs)), columns.split())


def printed(made_up, columns=""):
    """Return the headings and the rows of the Markdown table, and its caption."""
    heading, _, *rows, _, caption = files_of(made_up, columns)["table.md"].splitlines()
    return [line[2:-2].split(" | ") for line in (heading, *rows)], caption


def test_with_a_target_a_row_has_the_medians_and_ranges_of_its_seeds(made_up):
    for seed, curve in enumerate(([0.97, 0.98, 0.99], [0.5, 0.97, 0.98], [0.5, 0.6, 0.97])):
        made_up.train(f"backend=ddp seed={seed}", curve, seconds=5, sent=2_000_000)
    rows, caption = printed(made_up)
    assert rows == [
        ["method", "link", "seconds (emulated)", "steps", "MB", "accuracy (%)"],
        ["ddp", "2 Mbit/s", "10 [5, 15]", "200 [100, 300]", "4 [2, 6]", "98.00 [97.00, 99.00]"],
    ]
    # The range of three holds the median unless all fall on one side of it: 1 - 2 / 2**3.
    for words in ("Time to 97% test accuracy", "over 3 seeds, with 75% confidence", "Times are emulated"):
        assert words in caption
    (row,) = csv.DictReader(files_of(made_up, "seconds")["table.csv"].splitlines())
    assert row == {
        "seconds": "10.0",
        "seconds low": "5.0",
        "seconds high": "15.0",
        "target": "0.97",
        "origin": "emulated",
    }


def test_without_a_target_seeds_are_merged_and_a_seeds_repeats_count_once(made_up):
    for seed, accuracy in ((1, 0.1), (1, 0.1), (1, 0.1), (2, 0.2), (3, 0.6)):
        made_up.add(f"seed={seed}", test_accuracy=accuracy)
    made_up.add("seed=4", status=Status.DIVERGED, verdict=Verdict.UNCHECKED)
    assert printed(made_up, "method seeds accuracy")[0][1:] == [
        ["ddp (diverged)", "3", "20.00 [10.00, 60.00]"]
    ]


def test_columns_come_in_the_order_given_and_may_be_config_keys(made_up):
    made_up.train("backend=topk backend.ratio=0.1 steps=77", [0.99])
    made_up.train("backend=ddp backend.ratio=0.1 steps=77", [0.5, 0.99])
    assert printed(made_up, "steps backend backend.ratio steps=")[0] == [
        ["steps", "backend", "backend.ratio", "steps="],
        ["100", "topk", "0.1", "77"],
        ["200", "ddp", "-", "77"],
    ]


@pytest.mark.parametrize(
    ("line", "fields", "heading", "cells"),
    [
        ("lr=0.5", {}, "lr", ["0.25", "0.5"]),
        ("lr=0.25 backend=topk", {}, "method", ["ddp", "topk 1%"]),
        ("lr=0.25 backend.bucket_mb=3", {}, "method", ["ddp", "ddp bucket_mb=3.0"]),
        ("lr=0.25 model=branchnet", {}, "model", ["convnet", "branchnet"]),
        ("lr=0.25 check=none", {}, "check", ["auto", "none"]),
        ("lr=0.25", {"environment": {"commit": "f" * 40}}, "machine", ["1", "2"]),
        ("lr=0.25", {"environment": {"code": {"model": "f" * 64}}}, "model version", ["1", "2"]),
    ],
)
def test_what_tells_rows_apart_is_shown_though_nobody_picked_it(made_up, line, fields, heading, cells):
    made_up.add("lr=0.25")
    made_up.add(line, **fields)
    assert printed(made_up, "loss")[0] == [[heading, "loss"], *([cell, "1.5000"] for cell in cells)]


def test_a_setting_is_shown_even_where_the_methods_differ_too_and_without_its_folders(made_up):
    for backend, path in (("ddp", "/home/me/a.py:f"), ("topk", "/home/me/b.py:f")):
        made_up.train(f"backend={backend} optimizer=custom optimizer.factory={path}", [0.99])
    assert [row[:2] for row in printed(made_up, "steps")[0][1:]] == [["ddp", "a.py:f"], ["topk 1%", "b.py:f"]]


@pytest.mark.parametrize("has_target", [True, False])
def test_a_different_run_is_marked_in_every_format_whatever_the_columns(made_up, has_target):
    for seed, verdict in enumerate((Verdict.IDENTICAL, Verdict.DIFFERENT)):
        if has_target:
            made_up.train(f"backend=ddp seed={seed}", [0.99], verdict=verdict)
        else:
            made_up.add(f"seed={seed}", test_accuracy=0.99, verdict=verdict)
    assert all("ddp (different)" in text for text in files_of(made_up, "accuracy").values())


def test_a_doubtful_speed_has_a_mark_that_the_caption_explains(made_up):
    made_up.add("backend=ddp")
    made_up.add("backend=bucketed", environment={"crowded": True})
    rows, caption = printed(made_up, "sustained")
    assert rows[1:] == [["ddp", "200"], ["bucketed (a)", "200"]]
    assert caption.endswith("(a) more ranks than cores.")
    assert files_of(made_up, "sustained")["table.csv"].endswith(",more ranks than cores\n")


def test_an_unknown_column_lists_the_known_ones_and_writes_nothing(made_up, tmp_path):
    made_up.train("backend=ddp", [0.99])
    status, said = run_here("report", "in", "--columns", "method,secnds", cwd=tmp_path)
    assert status == 2
    assert all(words in said for words in ("no column secnds", "speed_up", "backend.ratio"))
    assert not (tmp_path / "report").exists()


def test_a_report_has_the_time_to_accuracy_first_and_every_figure_in_three_formats(made_up, report, tmp_path):
    for seed, last in enumerate((0.99, 0.99, 0.6)):
        made_up.train(
            f"backend=ddp seed={seed}", [0.5, last], steps=0, step_seconds=None, samples_per_second=None
        )
    report(plots=True, vectors=True)
    out = tmp_path / "report"
    figures = {path.name for path in out.iterdir() if path.suffix in (".png", ".pdf", ".svg")}
    assert figures == {f"accuracy_{x}.{kind}" for x in ("time", "bytes") for kind in ("png", "pdf", "svg")}
    (row,) = json.loads((out / "time_to_accuracy.json").read_text(), parse_constant=pytest.fail)
    assert (row["seconds"], row["seconds high"], row["reached"]) == (2, None, "2 of 3")
    page = (out / "index.html").read_text()
    assert page.index("2 [2, never]") < page.index("times are emulated") < page.index("Which is fastest")
