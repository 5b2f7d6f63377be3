import tarfile

import pytest

from bench.errors import BadInput
from bench.studies.kit import archive
from bench.studies.publish import tables


def test_the_costs_in_an_archive_of_the_first_release_are_published_as_a_benchmark(tmp_path):
    old = tmp_path / "old/mine-kit"
    old.mkdir(parents=True)
    (old / "cases.csv").write_text("case,outcome,seconds\ncosts,passed,90\n")
    launches = ["bare,0,cuda,0.1,", "none,0,cuda,0.2,0.11", "auto,0,cuda,0.21,0.12"]
    (old / "costs.csv").write_text("\n".join(["variant,round,device,wall,reported", *launches]))
    with tarfile.open(tmp_path / "kit.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "old", "results")
    archive.unpack(tmp_path / "kit.tar.gz", tmp_path)
    study = tables.analyse_archive(tmp_path / "results/mine-kit/costs/records.tar.xz")
    tables.write_page(study)
    assert study.outcome.tables["figures"]["figure"] == ["0.1000", "1.200", "2.000", "1.050"]
    assert "DOES NOT HOLD: with the checks of every step" in (study.folder / "README.md").read_text()


def test_a_file_that_is_no_archive_of_the_kit_is_refused(tmp_path):
    (tmp_path / "kit.tar.gz").write_text("cut short")
    with pytest.raises(BadInput, match="is not a whole archive"):
        archive.unpack(tmp_path / "kit.tar.gz", tmp_path)
    assert not (tmp_path / "results").exists()
