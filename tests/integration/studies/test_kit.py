"""The GPU kit, on the CPU."""

import shutil
import signal
import time
from dataclasses import replace

import pandas as pd
import pytest

from bench.studies.kit import archive, running
from bench.studies.kit.cases import KitCase, cases
from bench.studies.publish import tables


@pytest.mark.exhaustive
def test_a_kit_goes_on_after_a_failure_and_its_archive_can_be_published(tmp_path, monkeypatch):
    brief = "dataset.test_samples=0 out={out}"
    every = [
        KitCase("broken", "-c 'raise SystemExit(7)'", 60),
        KitCase("endless", "-c 'import time; time.sleep(600)'", 0.1),
        KitCase("sweep", f"-m bench -m backend=serial,ddp steps=5 {brief}", 300, is_timed=True),
    ]
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (work := tmp_path / "work").mkdir()
    outcomes = running.run_cases(every, work, time.monotonic() + 600, lanes=2)
    assert outcomes["outcome"].tolist() == ["failed with status 7", "stopped: out of time", "passed"]
    assert running.run_cases(every, work, time.monotonic(), 1)["outcome"].str.startswith("not started").all()
    shutil.rmtree(work / "sweep/001_backend=ddp")  # as if it had been cut short
    archive.write_archive(tmp_path / "kit.tar.gz", every, outcomes, work, "mine-kit")

    archive.unpack(tmp_path / "kit.tar.gz", tmp_path)
    folder = tmp_path / "results/mine-kit"
    archive.write_page(folder)
    study = tables.analyse_archive(folder / "sweep/records.tar.xz")
    tables.write_page(study)
    assert "| broken | failed with status 7 |" in (folder / "README.md").read_text()
    assert "DOES NOT HOLD: 1 of 2 runs finished" in (folder / "sweep/README.md").read_text()
    assert "[sweep](mine-kit/sweep/README.md)" in tables.index_of([study])
    assert not (tmp_path / "logs").exists()
    assert study.outcome.tables["runs"]["samples/s"] == [None]

    (again := tmp_path / "again").mkdir()
    mended = running.run_cases([KitCase("broken", "-c pass", 60)], again, time.monotonic() + 600, 1)
    outcomes = pd.concat([mended, running.run_cases(every[2:], again, time.monotonic(), 1)])
    archive.write_archive(tmp_path / "again.tar.gz", every, outcomes, again, "mine-kit")
    archive.unpack(tmp_path / "again.tar.gz", tmp_path)
    assert pd.read_csv(folder / "cases.csv")["outcome"].tolist() == [
        "passed",
        "stopped: out of time",
        "passed",
    ]
    assert (folder / "sweep/records.tar.xz").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "figures"), [("costs", 4), ("parallelize", 3)])
def test_the_kits_timings_are_published_as_benchmarks(tmp_path, monkeypatch, name, figures):
    (case,) = (case for case in cases(on_gpu=False, lanes=1) if case.name == name)
    every = [replace(case, command=f"{case.command} model=convnet steps=8", most_seconds=600)]
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    work = tmp_path / "work"
    work.mkdir()
    outcomes = running.run_cases(every, work, time.monotonic() + 600, lanes=1)
    assert outcomes["outcome"].tolist() == ["passed"], (work / f"{name}.log").read_text()
    archive.write_archive(tmp_path / "kit.tar.gz", every, outcomes, work, "mine-kit")
    archive.unpack(tmp_path / "kit.tar.gz", tmp_path)
    study = tables.analyse_archive(tmp_path / f"results/mine-kit/{name}/records.tar.xz")
    assert study.outcome.tables["figures"]["rounds"] == [3] * figures
    assert study.outcome.claims == []  # the target is for a GPU
