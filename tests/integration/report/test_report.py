"""`report` and `compare`, on copies of real records with known figures."""

import csv
import getpass
import html.parser
import json
import os
import shlex
import shutil

import pytest
import seaborn
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.colors import to_rgb
from support import ROOT, lockstep, run_command

from bench.config.command import command_for
from bench.config.compose import compose, group_options
from bench.config.fields import identity_fields, to_fields
from bench.records.claims import Claims, write_claims
from bench.records.privacy import anonymize, deanonymize, templates
from bench.report import drawing, formats
from bench.report.collect import ARCHIVE, unpacked
from bench.report.plots import colour_of, saved_figure
from bench.report.statistics import estimate
from bench.report.table import Table, format_speed
from benchmarks.tables import quoted_folders

NASTY = "=1+1 <b>&amp;</b> | *a* _b_ `c` [d](http://e.f) $x^2$ 50% #1 {\\g} ~~h~~ --;=2"


@pytest.fixture
def report(tmp_path, monkeypatch):
    def report(plots=True):
        if not plots:
            monkeypatch.setattr(drawing, "draw", lambda *_: [])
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


def page_texts(tmp_path):
    return [text.strip() for text in Cells((tmp_path / "report/index.html").read_text()).texts]


def test_every_format_is_made_from_the_same_raw_values(capsys):
    rows = [
        {"name": "-1", "speed": estimate([1000, 1250.5, 3000]), "error": -0.018, "unused": None},
        {"name": "2", "speed": estimate([0.5]), "error": None},
    ]
    table = Table(rows, {"speed": format_speed, "error": "+.1%"})
    assert table.numeric_columns == {"speed", "error", "unused"}  # by the values, not by how they look
    assert json.loads(formats.to_json(table)) == [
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
    assert formats.to_csv(table).splitlines()[1:] == ["'-1,1250.5,1000,3000,-0.018,", "2,0.5,,,,"]
    assert formats.to_csv(table, formatted=True).splitlines()[1] == """'-1,"1,250 [1,000, 3,000]",-1.8%,-"""
    printed = table.without_empty_columns()
    assert formats.to_markdown(printed).splitlines()[1::2] == ["| --- | --: | --: |", "| 2 | 0.500 | - |"]
    assert r"2 & 0.500 & - \\" in formats.to_latex(printed)
    formats.print_table(printed)
    assert capsys.readouterr().out.split()[-3:] == ["2", "0.500", "-"]


def test_rows_are_ranked_only_against_the_same_workload_and_never_when_different(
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


def test_the_page_opens_with_its_conclusions_and_ends_with_the_method(launches, report, real, tmp_path):
    launches("in", [100, 110, 120])
    launches("in", [200, 220, 240], backend="bucketed")
    launches("in", [900], of="wrong")
    shutil.copytree(real / "failed", tmp_path / "in/failed")
    report(plots=False)
    texts = page_texts(tmp_path)
    in_order = [
        "bucketed and ddp trained the same model as one process, in every run that was checked.",
        "bucketed is the fastest (local).",
        "ddp (0.50)",
        "1 run failed, diverged or did not end.",
        "These were asked for:",
        "1 run had a mistake injected, which was caught.",
        "samples/s",
        "Ranks by speed",
    ]
    places = [texts.index(text) for text in in_order]
    assert places == sorted(places)


def test_a_backend_that_ran_at_another_pace_is_named_beside_the_ranked_ones(report, tmp_path):
    published = unpacked(quoted_folders(ROOT)["scaling"] / ARCHIVE, tmp_path / "all")
    for path in published.glob("*/run.json"):
        config = json.loads(path.read_text())["config"]
        if (config["model"]["name"], config["nodes"], config["nproc_per_node"]) == ("resnet50", 4, 1):
            shutil.copytree(path.parent, tmp_path / "in" / path.parent.name)
    paces = {row["backend"]: row["settings"] for row in report(plots=False)["runs"]}
    assert "paced_speed=7.35" in paces["byteps"]
    assert "paced_speed=14.7" in paces["ddp"]
    texts = page_texts(tmp_path)
    assert "byteps (ran at another pace)" in texts
    assert any("In 1 workload a backend ran at another pace, and is not ranked." in text for text in texts)


def test_a_studys_claims_are_shown_and_one_that_fails_is_a_conclusion(launches, report, tmp_path):
    path = launches("in/study", [100]) / "run.json"
    fields = json.loads(path.read_text())
    fields["config"]["experiment"] = "exact"
    path.write_text(json.dumps(fields))
    write_claims(tmp_path / "in/study", Claims("exact", "About it.", ["a <b>"], ["c"]))
    with saved_figure(tmp_path / "in/study/exact.png", 1, 1):
        pass
    assert "unreadable" not in report(plots=False)
    in_order = ["A claim of exact does not hold: c.", "About it.", "Holds: a <b>", "The study's own plot."]
    assert [text for text in page_texts(tmp_path) if text in in_order] == in_order
    (tmp_path / "in/study/exact.png").write_bytes(b"cut short")
    assert [row["folder"] for row in report(plots=False)["unreadable"]] == ["in/study"]


def test_a_network_test_among_runs_is_said_to_be_left_out(launches, tmp_path):
    launches("in", [100])
    (tmp_path / "in/links").mkdir()
    (tmp_path / "in/links/network.json").write_text("{}")
    status, printed = run_command("report", "in", cwd=tmp_path)
    assert (status, "in/links is left out. It is a test of a network" in printed) == (0, True)
    assert any(text.startswith("in/links is left out.") for text in page_texts(tmp_path))
    status, printed = run_command("report", "in/links", cwd=tmp_path)
    assert (status, "It is a test of a network" in printed) == (2, True)


def test_markdown_says_what_all_rows_share(launches, report, tmp_path):
    path = launches("in", [100]) / "run.json"
    fields = json.loads(path.read_text())
    fields["config"]["seed"] = 77
    path.write_text(json.dumps(fields))
    report(plots=False)
    heading, *_, last = (tmp_path / "report/runs.md").read_text().splitlines()
    assert "| workload | rank by speed |" in heading
    assert last.startswith("All convnet runs have ")
    assert "seed=77" in last.split()


def test_rows_show_what_sets_them_apart_and_a_custom_model_goes_by_its_factory(launches, report, tmp_path):
    for seed, factory in ((1, "a:small"), (2, "a:small"), (2, "code/b.py:large")):
        path = launches("in", [seed]) / "run.json"
        fields = json.loads(path.read_text())
        fields["config"]["seed"] = seed
        fields["config"]["model"] |= {"name": "custom", "factory": factory}
        path.write_text(json.dumps(fields))
    assert [(row["model"], row["settings"]) for row in report(plots=False)["runs"]] == [
        ("custom", "model.factory=a:small seed=1"),
        ("custom", "model.factory=a:small seed=2"),
        ("custom", "model.factory=code/b.py:large seed=2"),
    ]
    assert "a:small on mnist_sample and b.py:large on" in (tmp_path / "report/index.html").read_text()


def test_a_config_that_goes_wrong_now_and_then_has_no_place_and_a_copy_is_no_launch(
    launches, report, tmp_path
):
    launches("in", [100, 110, 120])
    path = launches("in", [130]) / "run.json"
    path.write_text(path.read_text().replace('"identical"', '"different"'))
    original = launches("in", [50], backend="allreduce")
    for name in ("backup", "older"):
        shutil.copytree(original, tmp_path / "in" / name)
    assert [(row["samples/s"], row["launches"], row["place"]) for row in report(plots=False)["runs"]] == [
        (110, 3, "none: 1 other launch went wrong"),
        (130, 1, "none: different"),
        (50, 1, "none: under 3 launches"),
    ]


def test_identical_runs_with_other_weights_get_a_table_of_their_own(launches, report):
    launches("in", [100])
    path = launches("in", [100], backend="allreduce") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights_sha256": "0" * 64}))
    assert [row["backend"] for row in report(plots=False)["conflicts"]] == ["ddp", "allreduce"]


def test_a_clusters_gpus_are_set_against_one_of_their_kind_and_get_their_own_command(launches, report):
    launches("in", [100], of="serial", gpus=["A100"])
    launches("in", [999], of="serial", gpus=["H100"])
    for speed, algorithm in ((150, "Ring"), (180, "Tree")):
        launches(
            "in", [speed], gpus=["A100"] * 2, launcher="slurm", cores=64, settings={"NCCL_ALGO": algorithm}
        )
    assert [
        (row["efficiency"], row["command"].partition(" -m ")[0]) for row in report(plots=False)["scaling"]
    ] == [
        (0.75, "NCCL_ALGO=Ring srun -N2 -n2 python"),
        (0.9, "NCCL_ALGO=Tree srun -N2 -n2 python"),
    ]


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
    assert next(csv.DictReader(written["runs.csv"].splitlines()))["label"] == "'" + NASTY.replace(";=", ";'=")
    assert json.loads(written["runs.json"])[0]["label"] == NASTY
    assert r"\$x\textasciicircum{}2\$ 50\% \#1 \{\textbackslash{}g\}" in written["runs.tex"]


@pytest.mark.exhaustive
def test_a_label_survives_an_ascii_locale(launches, tmp_path):
    launches("a", [1], label="Zoë")
    launches("b", [1])
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"label: Zo\xeb in A" in lockstep("compare", "a", "b", cwd=tmp_path, env=plain).stdout
    assert lockstep("report", "a", cwd=tmp_path, env=plain).returncode == 0
    assert "Zoë" in (tmp_path / "report/runs.md").read_text("utf-8")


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
        lambda text: text.replace('"label": null', '"label": 5'),
        lambda text: text.replace('"gpus": []', '"gpus": 3'),
        lambda text: text.replace('"world_size": 2', '"world_size": 0'),
        lambda text: text.replace('"p50": ', '"p50": "x", "was": '),
        lambda text: text.replace('"memory_bytes": ', '"memory_bytes": Infinity, "was": '),
        lambda text: text.replace('"seed"', '"seeds"'),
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
    assert [row["folder"] for row in tables["unreadable"]] == [
        f"in/{n}" for n in sorted(range(4, 16), key=str)
    ]
    assert "newer Lockstep. Upgrade" in {row["folder"]: row["why"] for row in tables["unreadable"]}["in/15"]
    assert str(tmp_path) not in (tmp_path / "report/index.html").read_text()


def test_a_backend_keeps_a_colour_of_its_own_from_the_colour_blind_palette(tmp_path):
    with saved_figure(tmp_path / "colours.png", 1, 1):
        colours = {to_rgb(colour_of(backend)) for backend in group_options("backend")}
    assert len(colours) == len(group_options("backend"))
    assert colours >= set(seaborn.color_palette("colorblind"))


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
def test_a_rows_command_gives_its_config_again(line):
    fields = identity_fields(to_fields(compose(shlex.split(line)))) | {"experiment.name": ""}
    assert identity_fields(to_fields(compose(shlex.split(command_for(fields))[3:]))) == fields


def test_records_name_neither_the_home_folder_nor_the_user(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    private = {"a": ["/home/ada/data", "/scratch/ada/x", "/home/adam", "ada"]}
    assert anonymize(private) == {"a": ["~/data", "/scratch/{user}/x", "/home/adam", "ada"]}
    assert deanonymize(anonymize(private)) == private
    # All that an earlier version wrote, which has no templates.
    assert deanonymize({"a": ["~", "~/a,~/b", "x~/c"]}) == {
        "a": ["/home/ada", "/home/ada/a,/home/ada/b", "x~/c"]
    }

    @given(st.lists(st.sampled_from(["/home/ada", "ada", "{user}", "{home}", *"~/{}, x"])).map("".join))
    def comes_back_as_typed(text):
        fields = {"model": {"args": {"a": [text]}}}
        assert deanonymize(anonymize(fields), templates(fields)) == fields

    comes_back_as_typed()
    mixed = {"a": "/home/ada/{user}", "b": "/home/ada"}
    assert templates(mixed) == {"a": "{home}/{{user}}"}
