"""What the release of commit 9c6d46b stored still opens, whole. Its files are never to be edited."""

import shutil
import tarfile

import pytest
from support import ROOT, run_command

from bench import records
from bench.report.collect import ARCHIVE
from bench.studies.archives import pack

RELEASED = ROOT / "tests/fixtures/records/9c6d46b"


def test_a_report_shows_the_checks_and_the_predictions(tmp_path):
    names = ("check", "check_different", "unbroken", "predictions.csv")
    status, printed = run_command("report", *(str(RELEASED / name) for name in names), cwd=tmp_path)
    assert status == 0, printed
    page = (tmp_path / "report/index.html").read_text()
    for shown in ("unequal_weighting", "token_mean.py", "resnet50"):
        assert shown in page


def test_a_check_is_published_without_the_logs_of_any_of_its_launches(tmp_path):
    logs = shutil.copytree(RELEASED / "check", tmp_path / "sweep/check") / "logs"
    shutil.copytree(RELEASED / "check/logs", logs / "float32")
    pack(tmp_path / "sweep", tmp_path)
    with tarfile.open(tmp_path / ARCHIVE) as tar:
        assert tar.getnames() == ["check/run.json"]


@pytest.mark.parametrize("name", ["sharded", "crossed"])
def test_a_checkpoint_resumes_to_the_losses_of_the_unbroken_run(tmp_path, monkeypatch, name):
    """That ran under DDP, which on two ranks has the same bits as FSDP and as a crossed barrier."""
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    monkeypatch.syspath_prepend(RELEASED)
    status, printed = run_command(f"resume={name}", cwd=tmp_path)
    assert status == 0, printed
    record = records.read_record(folder)
    assert (record.verdict, [resumption.step for resumption in record.resumed]) == ("identical", [6])
    unbroken = records.read_steps(RELEASED / "unbroken")["loss"].tolist()
    assert records.read_steps(folder)["loss"].tolist() == pytest.approx(unbroken, rel=1e-5)  # on any CPU
