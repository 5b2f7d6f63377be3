import shutil
import tarfile

import pandas as pd
import pytest
from support import ROOT

from bench.report.collect import unpacked
from bench.studies import archives
from bench.studies.publish import tables

RELEASED = ROOT / "tests/fixtures/records/9c6d46b/benchmark.json"


@pytest.mark.parametrize(("seconds", "kept"), [(0.0253374, 0.02534), (0.0000342, 0.000034)])
def test_packing_rounds_a_short_step_less_than_a_long_one(tmp_path, seconds, kept):
    sweep = unpacked(next(ROOT.glob("results/*/sharding/records.tar.xz")), tmp_path / "sweep")
    path = min(sweep.rglob("steps.csv"))
    pd.read_csv(path).assign(seconds=seconds).to_csv(path, index=False)
    archives.pack(sweep, tmp_path)
    with tarfile.open(tmp_path / "records.tar.xz") as tar:
        packed = pd.read_csv(tar.extractfile(f"{path.parent.name}/steps.csv"))
    assert set(packed["seconds"]) == {kept}


def test_a_benchmark_of_the_first_release_is_published_with_its_bytes_unchanged(tmp_path):
    (tmp_path / "mine/benchmarks").mkdir(parents=True)
    old = shutil.copy(RELEASED, tmp_path / "mine/benchmarks/idle.json")
    archives.migrate_benchmarks(tmp_path)
    assert not old.exists()
    with tarfile.open(tmp_path / "mine/idle/records.tar.xz") as tar:
        assert tar.extractfile("benchmark.json").read() == RELEASED.read_bytes()
    study = tables.analyse_archive(tmp_path / "mine/idle/records.tar.xz")
    assert study.outcome.tables["figures"]["figure"] == ["0.4", "0.0"]
    assert (study.commits, study.command) == ("df45cb1", "python -m bench experiment=idle size=full")


def test_an_old_benchmark_neither_replaces_one_that_was_measured_since_nor_is_lost(tmp_path):
    for name in ("benchmarks", "idle"):
        (tmp_path / "mine" / name).mkdir(parents=True)
    old = shutil.copy(RELEASED, tmp_path / "mine/benchmarks/idle.json")
    (tmp_path / "mine/idle/records.tar.xz").write_text("newer")
    archives.migrate_benchmarks(tmp_path)
    assert (tmp_path / "mine/idle/records.tar.xz").read_text() == "newer"
    assert old.read_bytes() == RELEASED.read_bytes()
