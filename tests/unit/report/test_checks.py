"""Checks of scripts, in their summary and in a report."""

import html.parser
import json
import shutil
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from reporting import SUMMED, a_check, different, edit, run_here, save
from support import ROOT

from bench.records import Cause, Comparison, Status, Verdict, read_record
from bench.report.checks import Check
from bench.report.columns import launch_table
from bench.report.runs import Run

NASTY = "<b>&amp;</b> | `a` $x^2$ *b* {0}"


class Page(html.parser.HTMLParser):
    """The texts within each check's section."""

    def __init__(self, path):
        super().__init__()
        self.sections, self.texts = {}, []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        if tag == "details" and "id" in dict(attrs):
            self.texts = self.sections[dict(attrs)["id"]] = []
        elif tag == "img":
            self.texts.append("<img>")

    def handle_endtag(self, tag):
        if tag == "details":
            self.texts = []

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_checks_are_listed_worst_first_and_one_that_did_not_end_says_so(tmp_path, report):
    unchecked = {"verdict": Verdict.UNCHECKED}
    save(
        tmp_path / "in",
        a=a_check(config={"steps": 2, "expect": ["shared_randomness"], "out": "a"}),
        b=a_check((), **unchecked),
        c=a_check((), status=Status.RUNNING, **unchecked),
        d=a_check(status=Status.INTERRUPTED, **unchecked),
        e=a_check((), status=Status.FAILED, error="rank0 died. Its log is /a/e/logs/rank0.log", **unchecked),
        f=different(status=Status.FAILED, **unchecked),
    )
    tables = report()
    columns = ("check", "folder", "verdict", "cause", "step", "compared", "error/bound")
    assert [tuple(map(row.get, columns)) for row in tables["checks"]] == [
        (1, "in/f", "different", "gradient_scale", 1, 2, 4),
        (2, "in/c", "(running)", None, None, 0, None),
        (3, "in/d", "(interrupted)", None, None, 2, pytest.approx(0.02)),
        (4, "in/e", "(failed)", None, None, 0, None),
        (5, "in/b", "unchecked", None, None, 0, None),
        (6, "in/a", "equivalent", None, None, 2, pytest.approx(0.02)),
    ]
    command = "python -m bench check steps=2 'expect=[shared_randomness]' -- train.py"
    assert tables["checks"][5]["command"] == command
    failure = "failed after 0 steps: rank0 died. Its log is logs/rank0.log"
    assert {"check": 4, "kind": "status", "text": failure} in tables["check_notes"]
    assert set(tables) == {"checks", "check_notes"}


def test_each_check_has_its_own_section_and_a_later_report_leaves_no_plot_behind(tmp_path, report):
    tensors = [Comparison(1, 0.5, 0.125, "weight"), Comparison(0, 1.0, 0.0, "bias")]
    script = {"tensors": tensors, "stand_ins": ["gloo for nccl"]}
    save(tmp_path / "in", a=different(script=script, notes=["a note", "gloo for nccl"]), b=a_check(()))
    tables = report(plots=True)
    assert [row["error/bound"] for row in tables["check_tensors"]] == [4, None]
    kinds = [row["kind"] for row in tables["check_notes"] if row["check"] == 1]
    assert kinds == ["verdict", "note", "stand-in", "checked", "unchecked", "writes"]
    first, second = Page(tmp_path / "report/index.html").sections.values()
    own = {"a note", "gloo for nccl", "the epoch", "weight", "5.0e-01", "<img>"}
    assert (own - set(first), own & set(second)) == (set(), set())
    assert any(SUMMED.message in text for text in first)
    assert "No update was compared with one process." in second
    assert [path.name for path in (tmp_path / "report").glob("*.png")] == ["check_1.png"]
    report()
    assert not list((tmp_path / "report").glob("*.png"))


def test_the_users_text_stays_text(tmp_path, report):
    script = {"command": [NASTY], "tensors": [Comparison(0, 1.0, 0.5, NASTY)]}
    save(tmp_path / "in", a=a_check(script=script, config={"label": NASTY}, notes=[NASTY]))
    assert report()["checks"][0]["label"] == NASTY
    assert "<b>" not in (tmp_path / "report/index.html").read_text()
    assert Page(tmp_path / "report/index.html").sections["check_1"].count(NASTY) == 2
    for name in ("checks", "check_notes", "check_tensors"):
        rendered = MarkdownIt().enable("table").render((tmp_path / f"report/{name}.md").read_text())
        assert f"<td>{html.escape(NASTY)}</td>" in rendered


def test_a_checks_provisos_stand_wherever_its_verdict_does(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/records/9c6d46b/check", tmp_path / "in")
    script = json.loads((folder / "run.json").read_text())["script"]
    edit(folder, script=script | {"provisos": ["its stream has no end"]})
    assert run_here("report", "in", cwd=tmp_path)[0] == 0
    for name in ("checks.md", "checks.csv", "checks.json", "checks.tex", "check_notes.md"):
        assert "its stream has no end" in (tmp_path / "report" / name).read_text()
    page = (tmp_path / "report/index.html").read_text()
    assert ("equivalent, but its stream has no end</span>" in page, "with a proviso" in page) == (True, True)
    assert "its stream has no end" in launch_table([Run(folder, read_record(folder))])["notes"][0]


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("compare a a", "python -m bench report a a"),
        ("resume=a", "python -m bench check ranks=3 -- train.py"),
        ("replay=a", "python -m bench check ranks=3 -- train.py"),
        ("predict a link=10gbit", "model=resnet50 speed=350"),
        ("predict a/run.json link=10gbit", "model=resnet50 speed=350"),
    ],
)
def test_a_command_that_needs_a_run_refuses_a_check_and_names_the_fix(tmp_path, line, fix):
    save(tmp_path, a=a_check(config={"ranks": 3}))
    status, printed = run_here(*line.split(), cwd=tmp_path)
    assert status == 2
    assert printed.startswith("error: ")
    assert fix in printed


@pytest.mark.parametrize(
    ("kept_apart", "config", "words"),
    [
        (["/"], {"network": False}, "all the script's writes to files were discarded, and it had no network"),
        (["/"], {"network": True}, "were discarded, and the network was open"),
        ([], {"network": False}, "all went to the real files, and the network was open"),
        (["."], {}, "a file that was mounted there; any elsewhere were real, and the network was open"),
    ],
    ids=["contained", "network=true", "in place", "an earlier release"],
)
def test_the_summary_says_what_became_of_the_scripts_writes(tmp_path, kept_apart, config, words):
    record = replace(a_check(script={"kept_apart": kept_apart}), config=config)
    assert dict(Check(tmp_path, record).lines)["writes"].endswith(words)


def test_every_finding_is_stored_and_shown_with_what_ran(tmp_path, report):
    second = replace(SUMMED, cause=Cause.ORDER_REPEATS, message="No set_epoch.", figures={"n": float("inf")})
    ran = {"device": "simulated", "transport": "nccl", "strategy": "DDP"}
    save(tmp_path / "in", a=replace(different(script=ran), further_findings=[second]))
    assert read_record(tmp_path / "in/a").findings == [SUMMED, replace(second, figures={})]
    tables = report(plots=True)
    (row,) = tables["checks"]
    assert row["cause"] == "gradient_scale, order_repeats"
    assert row["ran"] == "on simulated GPUs, over nccl, under DDP"
    assert [note["kind"] for note in tables["check_notes"]][:3] == ["verdict", "also", "ran"]
    assert "No set_epoch. (order_repeats)" in Page(tmp_path / "report/index.html").sections["check_1"]


def test_the_reason_for_unchecked_stands_in_the_verdicts_line_and_only_there(tmp_path):
    notes = ["Dropout was off.", "The twin failed.", "It ended early."]
    record = a_check(script={"doubts": notes[1:]}, notes=notes, verdict=Verdict.UNCHECKED)
    lines = Check(tmp_path, record).lines
    assert lines[:3] == [("verdict", "unchecked: The twin failed."), ("note", notes[2]), ("note", notes[0])]
