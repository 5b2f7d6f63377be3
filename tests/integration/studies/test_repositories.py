"""The study on public repositories, tried on a made-up one."""

import signal
import subprocess
import tarfile
from dataclasses import replace

import pytest

from bench.cli import main
from bench.errors import Exit
from bench.records import Cause
from bench.studies.archives import pack
from bench.studies.publish.tables import analyse_archive
from bench.studies.repositories.case import Edit, InstalledPackage, Plant, Repository, ScriptCase, Truth
from bench.studies.repositories.cases import CASES
from bench.studies.repositories.clones import problems_of

TRAIN = """\
import os, pathlib, torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(int(os.environ["RANK"]))
width = int(pathlib.Path(os.environ["WIDTH_FILE"]).read_text())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    optimizer.zero_grad()
    loss = model(torch.randn(4, width)).square().mean()
    loss.backward()
    optimizer.step()
"""


def git(clone, *arguments):
    command = ["git", "-C", clone, "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def toy(tmp_path):
    """A case whose clone is tmp_path/toy."""

    def write_width(folder):
        (folder / "width.txt").write_text("3")

    clone = tmp_path / "toy"
    clone.mkdir()
    (clone / "train.py").write_text(TRAIN)
    for command in ("init", "add .", "commit -m first"):
        git(clone, *command.split())
    source = Repository("some/toy", git(clone, "rev-parse", "HEAD"))
    variables = {"WIDTH_FILE": "width.txt"}
    return ScriptCase(
        "toy", source, "train.py", Truth("A mean."), write_width, ["torch"], variables=variables
    )


def test_other_code_than_the_true_answer_is_about_is_refused_with_the_fix(toy, tmp_path):
    def problem(case):
        (only,) = problems_of(case, tmp_path)
        return only

    assert problems_of(toy, tmp_path) == []
    assert problem(replace(toy, packages=["no-such-package"])).endswith("pip install no-such-package")
    assert problem(replace(toy, source=InstalledPackage("torch", "0.1"))).endswith("pip install torch==0.1")
    (tmp_path / "toy/train.py").write_text("changed")
    assert problem(toy).startswith("train.py is modified")
    git(tmp_path / "toy", "commit", "-am", "second")
    assert problem(toy).endswith(f"checkout {toy.source.commit}")


def test_a_planted_mistake_and_a_refused_line_are_scored_resumed_and_published(
    toy, tmp_path, monkeypatch, capsys, outcome
):
    edit = Edit("train.py", 10, 'loss *= int(os.environ["WORLD_SIZE"])', replaces=0)
    summed = Plant("a sum over the ranks", Cause.GRADIENT_SCALE, [edit])
    monkeypatch.setitem(CASES, "summed", toy.planted("summed", summed))
    monkeypatch.setitem(CASES, "refused", replace(toy, name="refused", command="missing.py"))
    monkeypatch.setattr(signal, "signal", lambda *_: signal.SIG_DFL)
    sweep = tmp_path / "sweep"
    study = ["-m", "experiment=repositories", f"clones={tmp_path}", "case=summed,refused", "device=cpu"]
    assert main([*study, f"out={sweep}"]) == Exit.CLAIM_FAILED
    assert outcome.tables["planted"]["score"] == ["right"]
    assert outcome.tables["scripts"]["score"] == ["crash"]
    assert git(tmp_path / "toy", "status", "--porcelain", "--ignored") == ""

    capsys.readouterr()
    assert main([f"resume={sweep}"]) == Exit.CLAIM_FAILED
    assert capsys.readouterr().err.count("It has finished already.") == 2

    pack(sweep, tmp_path / "repositories")
    archive = tmp_path / "repositories/records.tar.xz"
    assert analyse_archive(archive).outcome.claims == outcome.claims
    with tarfile.open(archive) as tar:
        assert not any(b"/tmp/" in tar.extractfile(member).read() for member in tar)
