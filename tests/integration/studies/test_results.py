"""What is published follows from the published records."""

import re
import shlex
import shutil
import signal
import subprocess
import tarfile
import time
from itertools import combinations

import matplotlib.figure
import pandas as pd
import pytest
from matplotlib.legend import Legend
from support import ROOT

import bench
from bench.config.compose import single
from bench.config.request import Request
from bench.report import drawing
from bench.report.collect import collect_runs, unpacked
from bench.studies.faults import Deviation
from bench.studies.registry import STUDIES
from bench.system import environment
from benchmarks import headlines, results, tables
from benchmarks.figures import BenchmarkRecord, Figure
from benchmarks.kit import __main__ as kit
from benchmarks.kit import page
from benchmarks.kit.cases import Case, cases


def first_by_default(values):
    first, *others = values
    return [first, *(pytest.param(value, marks=pytest.mark.exhaustive) for value in others)]


def texts(root):
    paths = [
        root / "README.md",
        root / "bench/predict/calibration.json",
        root / "bench/predict/on_gpus.json",
        *root.glob("docs/**/*"),
        *root.glob("results/**/*"),
    ]
    kept = (path for path in paths if path.is_file())
    return {str(p.relative_to(root)): p.suffix in (".png", ".html", ".xz") or p.read_text() for p in kept}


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
    monkeypatch.setattr(drawing, "draw", lambda *_: [])
    tables.write_page(tmp_path)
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
    tables.write_page(tmp_path)
    for folder in tables.quoted_folders(tmp_path).values():
        tables._analysed(folder / "records.tar.xz")
    assert {"loss.png", "scaling.png", "check_1.png", "faults.png"} < set(checked)
    assert misplaced == []


def test_the_results_are_small_and_name_no_path():
    assert sum(path.stat().st_size for path in ROOT.glob("results/**/*")) < 10e6
    for archive in ROOT.glob("results/*/*/*.xz"):
        with tarfile.open(archive) as tar:
            for member in (entry for entry in tar if not entry.name.endswith(".csv")):
                assert not re.search(rb"(?<![\w])[/~]\w+/", tar.extractfile(member).read()), member.name


@pytest.mark.parametrize(("seconds", "kept"), [(0.0253374, 0.02534), (0.0000342, 0.000034)])
def test_packing_rounds_a_short_step_less_than_a_long_one(tmp_path, seconds, kept):
    sweep = unpacked(next(ROOT.glob("results/*/sharding/records.tar.xz")), tmp_path / "sweep")
    path = min(sweep.rglob("steps.csv"))
    pd.read_csv(path).assign(seconds=seconds).to_csv(path, index=False)
    results.pack(sweep, tmp_path)
    with tarfile.open(tmp_path / "records.tar.xz") as tar:
        packed = pd.read_csv(tar.extractfile(f"{path.parent.name}/steps.csv"))
    assert set(packed["seconds"]) == {kept}


def test_every_study_is_published_from_finished_runs_of_committed_code():
    quoted = tables.quoted_folders(ROOT)
    assert set(quoted) == set(STUDIES) == set(results.SIZE_OF)
    with collect_runs(list(quoted.values())) as found:
        assert not found.unreadable
        assert all(run.record.is_finished for run in found.runs)
        assert all(re.fullmatch("[0-9a-f]{40}", run.record.environment["commit"]) for run in found.runs)


@pytest.mark.parametrize("study", first_by_default(results.SIZE_OF))
def test_make_results_gives_every_study_a_size_that_it_has(study):
    for size in (None, "quick", "medium", "full"):
        config = single(results.arguments_for(study, size), None).config
        assert getattr(config.experiment, config.size)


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
    assert results.run_study("exact", sweep, overrides=overrides) == 0
    kept, lost = sorted(path.parent for path in sweep.glob("*/run.json"))
    shutil.rmtree(lost)
    (kept / "run.json").write_text((kept / "run.json").read_text().replace('"started": "2', '"started": "1'))
    results.main(["--machine", "mine", "--only", "exact", *overrides], tmp_path)
    with collect_runs([tmp_path / "results/mine"]) as found:
        assert [(run.record.status, run.record.started[0]) for run in found.runs] == [
            ("ok", "1"),
            ("ok", "2"),
        ]
    assert not sweep.exists()
    assert tables._analysed(tmp_path / "results/mine/exact/records.tar.xz").overrides.split() == overrides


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


@pytest.mark.parametrize(
    ("cpuinfo", "name"),
    [
        ("cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n", "AMD EPYC (family 25, model 1)"),
        ("cpu family\t: 26\nmodel\t\t: 2\nmodel name\t: AMD EPYC\n", "AMD EPYC (family 26, model 2)"),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n", "aarch64 (implementer 0x41, part 0xd0c)"),
        ("", "aarch64"),
    ],
)
def test_generations_of_a_cpu_that_share_a_name_are_other_hardware(cpuinfo, name, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert environment.cpu_name(f"processor\t: 0\n{cpuinfo}\nprocessor\t: 1\n") == name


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
    line = headlines._faults(table, table.drop_duplicates("fault"))
    assert re.findall(r"\d+", line) == ["1", "4", "6", "10", "4"]


@pytest.mark.exhaustive
def test_a_kit_goes_on_after_a_failure_and_its_archive_can_be_published(tmp_path, monkeypatch):
    brief = "dataset.test_samples=0 out={out}"
    every = [
        Case("broken", "-c 'raise SystemExit(7)'", 60),
        Case("endless", "-c 'import time; time.sleep(600)'", 0.1),
        Case("sweep", f"-m bench -m backend=serial,ddp steps=5 {brief}", 300, is_timed=True),
    ]
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (work := tmp_path / "work").mkdir()
    outcomes = kit.run_cases(every, work, time.monotonic() + 600, lanes=2)
    assert outcomes["outcome"].tolist() == ["failed with status 7", "stopped: out of time", "passed"]
    assert kit.run_cases(every, work, time.monotonic(), 1)["outcome"].str.startswith("not started").all()
    shutil.rmtree(work / "sweep/001_backend=ddp")  # as if it had been cut short
    kit.write_archive(tmp_path / "kit.tar.gz", every, outcomes, work, "mine-kit")

    page.unpack(tmp_path / "kit.tar.gz", tmp_path)
    folder = tmp_path / "results/mine-kit"
    page.write_page(folder)
    study = tables._analysed(folder / "sweep/records.tar.xz")
    tables._write_page(study)
    assert "| broken | failed with status 7 |" in (folder / "README.md").read_text()
    assert "DOES NOT HOLD: 1 of 2 runs finished" in (folder / "sweep/README.md").read_text()
    assert "[sweep](mine-kit/sweep/README.md)" in tables._index([study])
    assert not (tmp_path / "logs").exists()
    assert study.outcome.tables["runs"]["samples/s"] == [None]

    (again := tmp_path / "again").mkdir()
    mended = kit.run_cases([Case("broken", "-c pass", 60)], again, time.monotonic() + 600, 1)
    outcomes = pd.concat([mended, kit.run_cases(every[2:], again, time.monotonic(), 1)])
    kit.write_archive(tmp_path / "again.tar.gz", every, outcomes, again, "mine-kit")
    page.unpack(tmp_path / "again.tar.gz", tmp_path)
    assert pd.read_csv(folder / "cases.csv")["outcome"].tolist() == [
        "passed",
        "stopped: out of time",
        "passed",
    ]
    assert (folder / "sweep/records.tar.xz").exists()


@pytest.mark.parametrize(
    "case",
    first_by_default(case for case in cases(True, 1) if "tests" not in case.name),
    ids=lambda c: c.name,
)
def test_the_kits_settings_for_a_gpu_are_valid(case):
    words = shlex.split(case.command)
    config_dir = ROOT / "benchmarks/kit" if "--config-dir" in words else None
    request = Request.of([word for word in words if "=" in word], "-m" in words[1:], config_dir).resolved()
    assert {variant.config.device for variant in request.variants} == {"cuda"}


def test_a_benchmarks_values_are_kept_and_give_its_table(tmp_path):
    found = [Figure("a ratio", [1.5, 1.25, 2]), Figure.counting("named", [True, False, True], at_least=0.95)]
    BenchmarkRecord("About", {}, found).write(tmp_path / "one.json")
    assert BenchmarkRecord.read(tmp_path / "one.json").table.rows == [
        {"what": "a ratio", "rounds": 3, "figure": "1.50 [1.25, 2.00]"},
        {"what": "named", "rounds": None, "figure": "2 of 3"},
    ]
    assert str(found[1]).endswith("target at least 0.95: MISSED")


def test_figures_of_several_cases_make_a_row_for_each():
    found = [Figure(what, [value]) for what, value in {"a: x": 1, "b: x": 2, "b: y": 3, "z": 4}.items()]
    assert BenchmarkRecord("About", {}, found).by_case.text.to_dict("list") == {
        "case": ["a", "b"],
        "x": ["1.00", "2.00"],
        "y": ["-", "3.00"],
    }
