"""A report's page, and the folder that it is written to."""

import csv
import html.parser
import json
import re
import shutil

import pytest
from markdown_it import MarkdownIt
from reporting import run_here
from support import ROOT

from bench.errors import BadInput
from bench.records.formats import write_claims
from bench.records.schema import Claims
from bench.report import publish
from bench.report.collect import ARCHIVE, unpacked
from bench.report.plots import saved_figure
from bench.studies.publish.tables import quoted_folders

NASTY = "=1+1 <b>&amp;</b> | *a* _b_ `c` [d](http://e.f) $x^2$ 50% #1 {\\g} ~~h~~ --;=2"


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


def test_the_page_opens_with_its_conclusions_and_ends_with_the_method(launches, report, stored, tmp_path):
    launches("in", [100, 110, 120])
    launches("in", [200, 220, 240], backend="bucketed")
    launches("in", [900], of="wrong")
    shutil.copytree(stored / "failed", tmp_path / "in/failed")
    report()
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
    paces = {row["backend"]: row["settings"] for row in report()["runs"]}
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
    assert "unreadable" not in report()
    in_order = ["A claim of exact does not hold: c.", "About it.", "Holds: a <b>", "The study's own plot."]
    assert [text for text in page_texts(tmp_path) if text in in_order] == in_order
    (tmp_path / "in/study/exact.png").write_bytes(b"cut short")
    assert [row["folder"] for row in report()["unreadable"]] == ["in/study"]


def test_a_study_without_runs_shows_its_figures_and_damage_to_them_is_named(report, tmp_path):
    for name, text in (
        ("costs", "what,figure\nthe <b> gain,'+3%\n"),
        ("damaged", "what,figure\ncut short\n"),
    ):
        (tmp_path / "in" / name).mkdir(parents=True)
        write_claims(tmp_path / "in" / name, Claims(name, f"About {name}.", [], []))
        (tmp_path / "in" / name / "figures.csv").write_text(text)
    assert [row["folder"] for row in report()["unreadable"]] == ["in/damaged"]
    shutil.rmtree(tmp_path / "in/damaged")
    report()
    texts = page_texts(tmp_path)
    assert {"costs", "About costs.", "the <b> gain", "+3%"} <= set(texts)
    assert not any(text.startswith(("Nothing:", "The claims of")) for text in texts)


def test_a_network_test_among_runs_is_said_to_be_left_out(launches, tmp_path):
    launches("in", [100])
    (tmp_path / "in/links").mkdir()
    (tmp_path / "in/links/network.json").write_text("{}")
    status, printed = run_here("report", "in", cwd=tmp_path)
    assert (status, "in/links is left out. It is a test of a network" in printed) == (0, True)
    assert any(text.startswith("in/links is left out.") for text in page_texts(tmp_path))
    status, printed = run_here("report", "in/links", cwd=tmp_path)
    assert (status, "It is a test of a network" in printed) == (2, True)


def test_a_label_stays_text_everywhere_and_the_page_needs_nothing_else(launches, report, tmp_path):
    launches("in", [1], label=NASTY)
    report(plots=True)
    written = {
        path.name: path.read_text() for path in (tmp_path / "report").iterdir() if path.suffix != ".png"
    }
    page = Cells(written["index.html"])
    assert NASTY in page.texts
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert NASTY in Cells(MarkdownIt("js-default").render(written["runs.md"])).texts
    assert next(csv.DictReader(written["runs.csv"].splitlines()))["label"] == "'" + NASTY.replace(";=", ";'=")
    assert NASTY in Cells(MarkdownIt("js-default").render(written["table.md"])).texts
    assert next(csv.DictReader(written["table.csv"].splitlines()))["method"].startswith("'=1+1 ")
    assert json.loads(written["runs.json"])[0]["label"] == NASTY
    assert r"\$x\textasciicircum{}2\$ 50\% \#1 \{\textbackslash{}g\}" in written["runs.tex"]


def test_a_report_overwrites_nothing_but_a_report(launches, tmp_path):
    launches("in", [1])
    (tmp_path / "runs.csv").write_text("mine")
    assert run_here("report", "in", "--out", ".", cwd=tmp_path)[0] == 2
    assert (tmp_path / "runs.csv").read_text() == "mine"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_a_users_files_beside_an_earlier_report_are_neither_overwritten_nor_deleted(
    launches, report, tmp_path, lists_its_files
):
    launches("in", [1])
    launches("in", [1], of="wrong")
    report()
    out = tmp_path / "report"
    if not lists_its_files:  # as an earlier release wrote it
        (out / "index.html").write_text(re.sub('<meta name="files".*', "", (out / "index.html").read_text()))
        (out / "table.md").unlink()
        (out / "table.csv").unlink()
    for name in ("table.tex", "figure.pdf", "scaling.pdf", "time_to_accuracy.csv"):
        (out / name).write_text("mine")
    shutil.rmtree(tmp_path / "in/1")
    before = contents(out)
    with pytest.raises(BadInput, match=r"table\.tex is not from a report, or has been changed"):
        report()
    assert contents(out) == before
    (out / "table.tex").unlink()
    assert "findings" not in report()
    mine = {name for name, content in contents(out).items() if content == b"mine"}
    assert mine == {"figure.pdf", "scaling.pdf", "time_to_accuracy.csv"}


def test_the_published_page_embeds_no_image_and_leaves_no_stale_one(launches, tmp_path):
    root = launches("in/a study", [100]).parents[1]
    (root / "plots").mkdir()
    (root / "plots/stale.webp").touch()
    publish.write_published_page(root)
    images = set(re.findall('src="([^"]*)"', (root / "index.html").read_text()))
    assert images == {f"plots/{path.name}" for path in (root / "plots").iterdir()} != set()
    assert {path.name for path in root.iterdir()} == {"a study", "index.html", "plots"}
