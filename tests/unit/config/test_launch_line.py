import shlex
import sys

import pytest

from bench.config.launch_line import read_line
from bench.errors import BadInput

PYTHON = [sys.executable, "-u"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    for name, text, mode in [
        ("train.py", "", 0o644),
        ("train", "#!/usr/bin/env python", 0o755),
        ("bin/tool", "#!/usr/bin/env python", 0o755),
        ("run.sh", "", 0o644),
        ("go", "#!/bin/bash", 0o755),
    ]:
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)


@pytest.mark.parametrize(
    ("typed", "command", "variables", "is_bare"),
    [
        ("train.py A=1", [*PYTHON, "train.py", "A=1"], {}, True),
        ("./train", [*PYTHON, "./train"], {}, True),
        ("A=1 -m train", [*PYTHON, "-m", "train"], {"A": "1"}, True),
        ("A=1 env B=x=y torchrun train.py", ["torchrun", "train.py"], {"A": "1", "B": "x=y"}, False),
        ("env -u A python train.py", ["env", "-u", "A", "python", "train.py"], {}, False),
        ("bin/tool train", ["bin/tool", "train"], {}, False),
        ("./run.sh 2", ["bash", "./run.sh", "2"], {}, False),
        ("./go", ["./go"], {}, False),
        ("/opt/mpi/bin/mpirun python train.py", ["mpirun", "python", "train.py"], {}, False),
        ("'torchrun train.py'", ["bash", "-c", "torchrun train.py"], {}, False),
        ("'A=1 torchrun train.py'", ["bash", "-c", "A=1 torchrun train.py"], {}, False),
    ],
)
def test_only_a_script_or_a_module_is_bare(typed, command, variables, is_bare):
    line = read_line(shlex.split(typed))
    assert (line.command, line.variables, line.is_bare) == (command, variables, is_bare)


@pytest.mark.parametrize(
    ("typed", "fix"),
    [
        ("missing.py", "no script missing.py"),
        ("'my missing.py'", "no script my missing.py"),
        ("torchrn train.py", "no script or program torchrn"),
        ("-m", "-m and a module"),
        ("A=1", "not just A=1"),
        ("sbatch run.sh", "the command that sbatch would start on one node"),
    ],
)
def test_a_line_that_cannot_start_is_refused(typed, fix):
    with pytest.raises(BadInput, match=fix):
        read_line(shlex.split(typed))
