"""`report` and `compare`, on copies of real records with known figures."""

import csv
import getpass
import html.parser
import itertools
import json
import os
import shlex
import shutil

import pytest
import seaborn
from markdown_it import MarkdownIt
from matplotlib.colors import to_rgb
from support import lockstep, run_command

from bench.config.command import command_for
from bench.config.compose import compose, group_options
from bench.config.fields import to_fields, work_of
from bench.launch.job import prepare
from bench.launch.run import execute
from bench.privacy import anonymous, restored
from bench.report.plots import colour_of, figure_at

NASTY = "=1+1 <b>&amp;</b> | *a* _b_ `c` [d](http://e.f) $x^2$ 50% #1 {\\g} ~~h~~ --"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    lines = {"ddp": "", "serial": "backend=serial nodes=1", "wrong": "fault=sum_not_mean", "failed": "lr=1e9"}
    lines |= {"three": "nodes=3 global_batch=64 batch_size=32 accumulate=1 dtype=float32", "seed": "seed=2"}
    root = tmp_path_factory.mktemp("real")
    for name, line in lines.items():
        execute(
            prepare(compose(["steps=8", "device=cpu", "dataset.test_samples=0", *line.split()])), root / name
        )
    return root


@pytest.fixture
def launches(real, tmp_path):
    def launches(folder, speeds, of="ddp", backend=None, label=None, minutes=(), **environment):
        for speed, minute in itertools.zip_longest(speeds, minutes, fillvalue=0):
            own = tmp_path / folder / str(len(list((tmp_path / folder).glob("*"))))
            record = json.loads((shutil.copytree(real / of, own) / "run.json").read_text())
            record |= {"samples_per_second": speed, "step_seconds": 64 / speed}
            record |= {"started": f"2026-01-01T00:{minute:02}:00+00:00"}
            record["config"] |= {"label": label}
            record["config"]["backend"]["name"] = backend or record["config"]["backend"]["name"]
            record["environment"] |= {"crowded": False} | environment
            (own / "run.json").write_text(json.dumps(record))
        return own

    return launches


@pytest.fixture
def report(tmp_path):
    def report():
        status, printed = run_command("report", "in", cwd=tmp_path)
        assert status == 0, printed
        return {path.stem: json.loads(path.read_text()) for path in (tmp_path / "report").glob("*.json")}

    return report


class Cells(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.texts, self.links = [], []
        self.feed(page)

    def handle_data(self, data):
        self.texts.append(data)

    def handle_starttag(self, tag, attrs):
        self.links += [value for name, value in attrs if name in ("src", "href")]


def test_rows_are_ranked_only_against_the_same_work_and_never_when_different(
    launches, report, real, tmp_path
):
    launches("in", [100, 110, 120])
    launches("in", [115, 130, 140], backend="bucketed")
    launches("in", [50, 60, 70], backend="allreduce")
    launches("in", [900, 900, 900], of="wrong")
    launches("in", [1, 2, 3], cpu="another")
    launches("in", [5], memory_bytes=2**40)
    launches("in", [7], of="seed")
    launches("in", [40, 100, 100], of="serial")
    shutil.copytree(real / "failed", tmp_path / "in/failed")
    tables = report()
    assert {row["samples/s"]: (row["launches"], row["place"]) for row in tables["runs"]} == {
        110: (3, "1 of 3"),
        130: (3, "1 of 3"),
        60: (3, "3 of 3"),
        900: (3, "none: different"),
        2: (3, "1 of 1"),
        5: (1, "none: under 3 launches"),
        7: (1, "none: under 3 launches"),
        100: (3, "none: the reference"),
    }
    assert [row["cause"] for row in tables["findings"]] == ["gradient_scale"]
    assert [row["what happened"][:8] for row in tables["failed"]] == ["diverged"]
    assert [row["cpu"] for row in tables["machines"]].count("another") == 1
    # The median of the rounds' ratios to twice the serial speed.
    efficiencies = {"ddp": 120 / 200, "bucketed": 140 / 200, "allreduce": 70 / 200}
    assert {
        row["backend"]: row["efficiency"] for row in tables["scaling"] if row["efficiency"]
    } == efficiencies
    for name in ("runs", "findings", "scaling", "split", "failed"):
        assert all({"verdict", "launches", "origin", "command"} <= set(row) for row in tables[name])


def test_a_label_stays_text_everywhere_and_the_page_needs_nothing_else(launches, tmp_path):
    launches("in", [1], label=NASTY)
    result = lockstep("report", "in", cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert (result.returncode, "torch" in result.stderr) == (0, False)
    written = {
        path.name: path.read_text() for path in (tmp_path / "report").iterdir() if path.suffix != ".png"
    }
    page = Cells(written["index.html"])
    assert NASTY in page.texts
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert NASTY in Cells(MarkdownIt("js-default").render(written["runs.md"])).texts
    assert next(csv.DictReader(written["runs.csv"].splitlines()))["label"] == f"'{NASTY}"
    assert json.loads(written["runs.json"])[0]["label"] == NASTY
    assert r"\$x\textasciicircum{}2\$ 50\% \#1 \{\textbackslash{}g\}" in written["runs.tex"]


def test_damage_is_named_and_an_editors_changes_do_not_matter(launches, report, tmp_path):
    for name in ("run.json", "steps.csv"):
        for encoding in ("utf-8-sig", "utf-16"):
            path = launches("in", [10]) / name
            path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    damages = [
        lambda text: text[:100],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"step_seconds": 6.4', '"step_seconds": "fast"'),
        lambda text: text.replace('"crowded"', '"x"'),
        lambda text: text.replace('"format_version": 1', '"format_version": 99'),
    ]
    for damage in damages:
        path = launches("in", [10]) / "run.json"
        path.write_text(damage(path.read_text()))
    path = launches("in", [10]) / "run.json"
    path.write_text(path.read_text().replace("{", '{"added later": 1, ', 1))
    path = launches("in", [10]) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True).replace(".0,", ","))
    tables = report()
    assert [row["launches"] for row in tables["runs"]] == [6]
    assert [row["folder"] for row in tables["unreadable"]] == [f"in/{n}" for n in range(4, 10)]
    assert "newer Lockstep. Upgrade" in tables["unreadable"][-1]["why"]
    assert str(tmp_path) not in (tmp_path / "report/index.html").read_text()


def test_a_backend_keeps_a_colour_of_its_own_from_the_colour_blind_palette(tmp_path):
    with figure_at(tmp_path / "colours.png", 1, 1):
        colours = {to_rgb(colour_of(backend)) for backend in group_options("backend")}
    assert len(colours) == len(group_options("backend"))
    assert colours <= set(seaborn.color_palette("colorblind"))


def test_a_report_overwrites_nothing_but_a_report(launches, tmp_path):
    launches("in", [1])
    (tmp_path / "runs.csv").write_text("mine")
    assert run_command("report", "in", "--out", ".", cwd=tmp_path)[0] == 2
    assert (tmp_path / "runs.csv").read_text() == "mine"


@pytest.mark.parametrize(
    "line",
    [
        "optimizer=adamw optimizer.weight_decay=0 dataset=synthetic nproc_per_node=[4,3] lr=1e-7",
        "backend=ddp_fp16 model=payload launcher=emulated link=1gbit "
        "link_changes=[{step:1,host:0,link:5mbit}]",
        "model=custom model.factory=a/b.py:c \"model.args={d:'007',e:'x, y',f:[1.5,null]}\" 'label=a $b, "
        "(c)'",
        "experiment=byteps_loss_curve model=alexnet gpus=2",
    ],
)
def test_a_rows_command_gives_its_work_again(line):
    work = work_of(to_fields(compose(shlex.split(line)))) | {"experiment.name": ""}
    assert work_of(to_fields(compose(shlex.split(command_for(work))[3:]))) == work


def test_records_name_neither_the_home_folder_nor_the_user(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    private = {"a": ["/home/ada/data", "/scratch/ada/x", "/home/adam", "ada"]}
    assert anonymous(private) == {"a": ["~/data", "/scratch/{user}/x", "/home/adam", "ada"]}
    assert restored(anonymous(private)) == private


@pytest.mark.parametrize(
    ("other", "status", "said"),
    [
        ("ddp", 0, "yes, in every bit"),
        ("seed", 0, "no: they differ in seed"),
        ("wrong", 3, "no: B is different: at step 0"),
        ("failed", 1, "is left out: diverged"),
    ],
)
def test_compare_says_whether_it_is_the_same_model(real, other, status, said):
    found, printed = run_command("compare", "ddp", other, cwd=real)
    assert (found, said in printed) == (status, True), printed


def test_compare_lists_what_differs_and_gives_no_verdict_on_speed_from_one_launch(real):
    printed = run_command("compare", "ddp", "three", cwd=real)[1]
    for said in (
        "same model   yes",
        "too few launches",
        "nodes: 2 in A, 3 in B",
        "ranks_per_node: [1,1] in A",
    ):
        assert said in printed


@pytest.mark.parametrize(
    ("speeds", "status", "said"),
    [
        ([101, 97, 99, 104, 100, 102], 0, "no detectable difference"),
        ([96, 96.1, 96.2, 96.3, 96.4, 96.5], 0, "A is faster"),
        ([79, 80, 81, 80, 80, 80], 4, "A is faster: B runs 0.800 ["),
        ([120, 121, 119, 122, 118, 120], 0, "B is faster"),
        ([50, 50], 2, "repeats=4"),
    ],
)
def test_the_gate_fails_only_when_b_is_detectably_slower_than_allowed(
    launches, tmp_path, speeds, status, said
):
    launches("a", [100, 99, 101, 100, 98, 102])
    launches("b", speeds, commit="later")
    found, printed = run_command("compare", "a", "b", "--threshold", "5%", cwd=tmp_path)
    assert (found, said in printed) == (status, True), printed


def test_two_sweeps_are_compared_variant_by_variant(launches, tmp_path):
    for folder, speed in (("a", 100), ("b", 50)):
        launches(folder, range(100, 106))
        launches(folder, range(speed, speed + 6), backend="byteps")
    status, printed = run_command("compare", "a", "b", "--threshold", "5%", cwd=tmp_path)
    assert (status, "slower in 1 of 2" in printed) == (4, True)
    launches("a", [1], of="seed")
    status, printed = run_command("compare", "a", "b", "--threshold", "5%", cwd=tmp_path)
    assert (status, "seed=2 is only in A" in printed) == (1, True)


@pytest.mark.parametrize(("in_turns", "said"), [(True, "B is faster"), (False, "no detectable difference")])
def test_one_side_after_the_other_needs_more_evidence_than_launches_in_turns(
    launches, tmp_path, in_turns, said
):
    """Four of the 36 pairs are out of order: a chance of 2.6% for sides that are alike."""
    launches("a", [100, 101, 102, 103, 106, 107], minutes=range(0, 12, 2))
    launches("b", [104, 105, 108, 109, 110, 111], minutes=range(1, 12, 2) if in_turns else range(20, 26))
    printed = run_command("compare", "a", "b", cwd=tmp_path)[1]
    assert (said in printed, "not launched in turns" in printed) == (True, not in_turns), printed


def test_one_slow_spell_of_the_machine_is_no_regression_however_many_launches_it_holds(launches, tmp_path):
    launches("a", [100, 101, 99] * 6, minutes=range(18))
    launches("b", [80, 81, 79] * 4 + [100, 101, 99] * 2, minutes=range(18, 36))
    status, printed = run_command("compare", "a", "b", "--threshold", "0%", cwd=tmp_path)
    assert (status, "no detectable difference" in printed) == (0, True), printed
