"""Checks of scripts in `report`, `bench.load` and `bench.check`."""

import html.parser
import json
import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from support import ROOT, run_command

import bench
from bench.config.check import CheckConfig
from bench.records import Cause, Comparison, Finding, Record, ScriptCheck, Status, Verdict, write_record
from bench.report import check_plots, drawing, publish
from bench.report.checks import Check

NASTY = "<b>&amp;</b> | `a` $x^2$ *b* {0}"
SUMMED = Finding(Cause.GRADIENT_SCALE, 1, 0, "weight", "at step 1 every gradient is 2 times one process's.")
SCRIPT = """
import os, sys, torch
assert (sys.argv[1:], os.getcwd()) == (["a b", "--lr=1"], os.environ["FOLDER"])
assert sys.path[0] == os.getcwd() and "/only/the/callers" not in sys.path
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, data = torch.optim.SGD(model.parameters(), 0.1), torch.arange(64.0).view(16, 4).sin()
for x in torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()
"""


def a_check(errors=(1e-7, 2e-7), bound=1e-5, script=None, config=None, **fields):
    steps = [Comparison(step, error, bound) for step, error in enumerate(errors)]
    found = ScriptCheck(["train.py"], steps, [], [], ["gradients"], ["the epoch"], kept_apart=["/data"])
    record = Record(asdict(CheckConfig(**config or {})), {}, "2026-01-01T00:00:00+00:00", 2, steps=len(steps))
    fields = {"status": Status.OK, "verdict": Verdict.EQUIVALENT} | fields
    return replace(record, script=replace(found, **script or {}), **fields)


def different(**fields):
    return a_check((0.0, 1.0), 0.25, **{"verdict": Verdict.DIFFERENT, "finding": SUMMED} | fields)


def save(root, **records):
    for name, record in records.items():
        (root / name).mkdir(parents=True)
        write_record(root / name, record)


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


@pytest.fixture
def report(tmp_path, monkeypatch):
    def report(plots=False):
        with monkeypatch.context() as patch:
            if not plots:
                patch.setattr(drawing, "draw", lambda *_: [])
            assert publish.report([tmp_path / "in"], tmp_path / "out") == 0
        return {path.stem: json.loads(path.read_text()) for path in (tmp_path / "out").glob("*.json")}

    return report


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
    first, second = Page(tmp_path / "out/index.html").sections.values()
    own = {"a note", "gloo for nccl", "the epoch", "weight", "5.0e-01", "<img>"}
    assert (own - set(first), own & set(second)) == (set(), set())
    assert any(SUMMED.message in text for text in first)
    assert "No update was compared with one process." in second
    assert [path.name for path in (tmp_path / "out").glob("*.png")] == ["check_1.png"]
    report()
    assert not list((tmp_path / "out").glob("*.png"))


def test_the_users_text_stays_text(tmp_path, report):
    script = {"command": [NASTY], "tensors": [Comparison(0, 1.0, 0.5, NASTY)]}
    save(tmp_path / "in", a=a_check(script=script, config={"label": NASTY}, notes=[NASTY]))
    assert report()["checks"][0]["label"] == NASTY
    assert "<b>" not in (tmp_path / "out/index.html").read_text()
    assert Page(tmp_path / "out/index.html").sections["check_1"].count(NASTY) == 2
    for name in ("checks", "check_notes", "check_tensors"):
        rendered = MarkdownIt().enable("table").render((tmp_path / f"out/{name}.md").read_text())
        assert f"<td>{html.escape(NASTY)}</td>" in rendered


@pytest.mark.parametrize(
    ("errors", "bound", "points"),
    [
        ((0, 1e-7, 2), 1e-5, {"of exactly 0": [0, 1e-8], "": [1, 1e-7], "past the bound": [2, 2]}),
        ((0,), 0, {"of exactly 0": [0, 1e-8]}),
        ((1e308,), 1e-5, {"past the bound": [0, 1e30]}),
    ],
)
def test_every_error_lies_within_the_log_axis(monkeypatch, errors, bound, points):
    figure = Figure()
    monkeypatch.setattr(check_plots, "saved_figure", contextmanager(lambda *_: (yield figure)))
    check_plots.errors_by_step(Check(Path(), a_check(errors, bound)), Path())
    (axes,) = figure.axes
    drawn = {line.get_label(): line.get_xydata().ravel().tolist() for line in axes.lines[1:]}
    assert drawn == {f"error {name}".strip(): pytest.approx(xy, abs=0) for name, xy in points.items()}
    low, high = axes.get_ylim()
    assert axes.get_yscale() == "log"
    assert all(low < height < high for line in axes.lines for height in line.get_ydata())


def test_checks_are_read_beside_runs_and_from_archives_and_a_copy_counts_once(tmp_path, report, capsys):
    save(tmp_path / "in", good=a_check(config={"label": "mine"}))
    save(tmp_path / "packed", bad=different(), copy=a_check(config={"label": "mine"}))
    (tmp_path / "in/published").mkdir()
    with tarfile.open(tmp_path / "in/published/records.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "packed", ".")
    alone = bench.load(tmp_path / "in")
    assert (len(alone.runs), len(alone.steps), alone.exit_status) == (0, 0, 3)
    assert alone.checks["verdict"].to_dict() == {"in/good": "equivalent", "in/published/bad": "different"}
    assert alone.checks.loc["in/published/bad", ["cause", "step"]].tolist() == ["gradient_scale", 1]

    (tmp_path / "in/runs").symlink_to(released := ROOT / "tests/fixtures/records/1a064ee")
    runs, mixed = bench.load(released), bench.load(tmp_path / "in")
    assert (len(runs.checks), len(mixed.checks), len(mixed.runs)) == (0, 2, len(runs.runs))
    assert {"checks", "runs", "machines"} <= set(report())
    assert f"{len(runs.runs)} runs and 2 checks, and 1 copies" in capsys.readouterr().out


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
    status, printed = run_command(*line.split(), cwd=tmp_path)
    assert status == 2
    assert printed.startswith("error: ")
    assert fix in printed


def test_a_checks_summary_needs_no_heavy_import():
    code = "import sys, bench.report.checks; print({'pandas', 'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        ((), {}, "The script and its arguments"),
        ((Path("missing.py"),), {}, "There is no script missing.py"),
        (("-m", "train"), {"ranks": 1}, "ranks=1"),
        (("-m", "train"), {"rank": 2}, "Did you mean ranks"),
        (("-m", "train"), {"expect": ["nothing"]}, "nothing"),
        (("-m", "train"), {"twin_args": ["--gpus", 1]}, "twin_args='--gpus 1'"),
        (("-m", "train"), {"out": Path("taken")}, "already holds"),
    ],
)
def test_check_raises_for_bad_input(tmp_path, monkeypatch, script, settings, message):
    save(tmp_path, taken=a_check())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bench.BadInput, match=message):
        bench.check(*script, **settings)


def test_check_runs_a_script_as_the_command_does_even_beside_a_bench_py(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "bench.py").write_text("raise SystemExit('the wrong bench')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("/only/the/callers")
    monkeypatch.setenv("FOLDER", os.fspath(tmp_path))
    settings = {"steps": 2, "expect": [Cause.SHARED_RANDOMNESS], "label": "a, b", "in_place": True}
    result = bench.check(Path("train.py"), "a b", "--lr=1", **settings)
    assert (result.verdict, result.exit_status, bool(result)) == ("different", 3, False), str(result)
    # The mean of two ranks' sums is half of one process's sum.
    assert (result.finding.step, result.steps["step"][0]) == (0, 0)
    assert result.steps["error"][0] == pytest.approx(0.5, abs=1e-5)
    assert result.finding.message in repr(result)
    assert capsys.readouterr().err.endswith(f"{result}\n")
    assert bench.load(result.folder).checks["label"].tolist() == ["a, b"]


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
