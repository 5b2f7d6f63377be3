"""What is published follows from the published records."""

import re
import shutil
import subprocess
import sys
import tarfile
from itertools import combinations

import matplotlib.figure
import pytest
from matplotlib.legend import Legend
from support import ROOT

import bench
from bench.report import publish
from bench.report.collect import collect_runs
from bench.studies import __main__ as maintenance
from bench.studies.publish import tables
from bench.studies.registry import STUDIES, has_its_result
from bench.system import environment


def texts(root):
    paths = [
        root / "README.md",
        root / "bench/predict/calibration.json",
        root / "bench/predict/on_gpus.json",
        *root.glob("docs/**/*"),
        *root.glob("results/**/*"),
    ]
    kept = (path for path in paths if path.is_file())
    return {
        str(p.relative_to(root)): p.suffix in (".png", ".webp", ".html", ".xz") or p.read_text() for p in kept
    }


def test_the_committed_tables_and_quoted_figures_are_what_make_tables_gives(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copytree(ROOT / "results", tmp_path / "results")
    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / "bench/predict").mkdir(parents=True)
    tables.rebuild(tmp_path)
    assert texts(tmp_path) == texts(ROOT)


def test_the_committed_page_is_the_report_of_the_records(tmp_path, monkeypatch):
    def words(root):
        return re.sub("<figure>.*?</figure>", "", (root / "results/index.html").read_text()).split()

    shutil.copytree(ROOT / "results", tmp_path / "results")
    monkeypatch.setattr(publish, "draw_plots", lambda *_: [])
    tables.write_report(tmp_path)
    assert words(tmp_path) == words(ROOT)


@pytest.mark.exhaustive
def test_no_published_plot_has_words_that_overlap_or_leave_it(tmp_path, monkeypatch):
    save, checked, misplaced = matplotlib.figure.Figure.savefig, [], []

    def save_and_look(figure, path, **options):
        save(figure, path, **options)
        figure.draw_without_rendering()
        parts = figure.findobj(Legend) + [text for one in (figure, *figure.subfigs) for text in one.texts]
        parts += [text for axes in figure.axes for text in (axes.title, axes.xaxis.label, axes.yaxis.label)]
        boxes = {part: box for part in parts if (box := part.get_window_extent()).width and box.height}
        room = figure.bbox.padded(1)
        misplaced.extend((path.name, a) for a, box in boxes.items() if room.count_contains(box.corners()) < 4)
        misplaced.extend((path.name, a, b) for a, b in combinations(boxes, 2) if boxes[a].overlaps(boxes[b]))
        checked.append(path.name)

    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", save_and_look)
    shutil.copytree(ROOT / "results", tmp_path / "results")
    tables.write_report(tmp_path)
    for folder in tables.quoted_folders(tmp_path).values():
        tables.analyse_archive(folder / "records.tar.xz")
    assert {"loss.png", "scaling.png", "check_1.png", "faults.png"} < set(checked)
    assert misplaced == []


def test_the_results_are_small_and_name_no_path():
    assert sum(path.stat().st_size for path in ROOT.glob("results/**/*")) < 10e6
    for archive in ROOT.glob("results/*/*/*.xz"):
        with tarfile.open(archive) as tar:
            for member in (entry for entry in tar if not entry.name.endswith(".csv")):
                assert not re.search(rb"(?<![\w])[/~]\w+/", tar.extractfile(member).read()), member.name


def test_every_study_is_published_from_finished_runs_of_committed_code():
    quoted = tables.quoted_folders(ROOT)
    assert set(quoted) == set(STUDIES)
    for name, folder in quoted.items():
        with collect_runs([folder]) as found:
            assert not found.unreadable
            for run in (*found.runs, *found.checks):
                assert has_its_result(name, run.record), name
                assert re.fullmatch("[0-9a-f]{40}", run.record.environment["commit"]), name


@pytest.mark.exhaustive
def test_make_results_carries_on_where_it_stopped(tmp_path):
    overrides = [
        "model=convnet",
        "backend=ddp",
        "steps=2",
        "nodes=2",
        "global_batch=16",
        "lr=0.01",
        "dataset.test_samples=0",
    ]
    sweep = tmp_path / "runs/results/mine/exact"
    started = [sys.executable, "-m", "bench", "experiment=exact", "size=full", *overrides, f"out={sweep}"]
    assert subprocess.run(started, check=False).returncode == 0
    kept, lost = sorted(path.parent for path in sweep.glob("*/run.json"))
    shutil.rmtree(lost)
    (kept / "run.json").write_text((kept / "run.json").read_text().replace('"started": "2', '"started": "1'))
    maintenance.main(["results", "--machine", "mine", "--only", "exact", *overrides], tmp_path)
    with collect_runs([tmp_path / "results/mine"]) as found:
        assert [(run.record.status, run.record.started[0]) for run in found.runs] == [
            ("ok", "1"),
            ("ok", "2"),
        ]
    assert not sweep.exists()
    command = tables.analyse_archive(tmp_path / "results/mine/exact/records.tar.xz").command
    assert command.split() == ["python", "-m", "bench", "experiment=exact", "size=full", *overrides]


def test_new_results_do_not_make_the_commit_dirty_but_new_code_does(tmp_path, monkeypatch):
    files = [tmp_path / name for name in ("results/README.md", "conf/config.yaml")]
    for path in files:
        path.parent.mkdir()
        path.touch()
    for command in (
        "init -q",
        "add .",
        "-c user.name=a -c user.email=a@b -c commit.gpgsign=false commit -qm a",
    ):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    monkeypatch.setattr(bench, "__file__", str(tmp_path / "bench/__init__.py"))
    commits = []
    for path in files:
        path.write_text("changed")
        commits.append(environment._commit())
    assert (len(commits[0]), commits[1][:46]) == (40, f"{commits[0]}-dirty")
