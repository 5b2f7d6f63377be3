"""`lockstep`, as pip would install it, and `--json` from real processes."""

import json
import os
import signal
import subprocess
import sys
import tomllib

import pytest
from script_jobs import free_port
from support import ROOT, run_command

MODEL = """
import atexit, os, torch
print("imported")
os.write(1, b"from C")
atexit.register(print, "at exit")
def build():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
"""
SHORT = "steps=2 dataset.test_samples=0"


@pytest.fixture
def shell(tmp_path):
    """Run a line in a folder that has a bench.py of its own, as nanoGPT does."""
    module, name = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"][
        "lockstep"
    ].split(":")
    script = tmp_path / "bin/lockstep"
    script.parent.mkdir()
    script.write_text(f"#!{sys.executable}\nfrom {module} import {name}\nraise SystemExit({name}())\n")
    script.chmod(0o755)
    (tmp_path / "bench.py").write_text("raise SystemExit('the wrong bench')")
    (tmp_path / "mine.py").write_text(MODEL)
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/few.yaml").write_text("defaults: [exact]\nexperiment: {quick: [nodes=2]}")
    variables = os.environ | {"PATH": f"{script.parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}

    def shell(line):
        return subprocess.run(
            ["bash", "-c", line],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=600,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return shell


def test_a_runs_document_has_its_record_and_its_row(tmp_path):
    status, printed = run_command("--json", "nodes=1", *SHORT.split(), "out=o", cwd=tmp_path)
    found = json.loads(printed[printed.index('{\n  "format_version"') :])
    assert (status, found["folder"], found["runs"][0]["verdict"]) == (0, "o", "identical")
    assert found["record"] == json.loads((tmp_path / "o/run.json").read_text())


@pytest.mark.exhaustive
def test_it_finds_a_factory_in_the_working_folder_whose_output_spoils_no_document(shell):
    result = shell(
        f"lockstep --json model=custom model.factory=mine:build {SHORT} 'hydra.run.dir=o${{steps}}'"
    )
    found = json.loads(result.stdout)
    assert (result.returncode, found["folder"], found["runs"][0]["verdict"]) == (0, "o2", "identical")


def test_bash_completes_it_without_torch(shell, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    tab = "COMP_LINE='lockstep backend=bu' COMP_POINT=19 COMP_CWORD=1 hydra_bash_completion"
    result = shell(f'eval "$(lockstep -sc install=bash)"; {tab}; echo "${{COMPREPLY[@]}}"')
    assert (result.stdout, result.stderr) == ("backend=bucketed\n", "")


def test_ctrl_c_during_the_import_of_torch_gives_a_document(shell, tmp_path):
    (tmp_path / "torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    result = shell("lockstep --json")
    assert (result.returncode, json.loads(result.stdout)["error"]) == (1, "It was interrupted.")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("line", "field", "count"),
    [
        (f"-m seed=1,2 {SHORT}", "runs", 2),
        ("-m backend=ddp,serial dry_run=true", "planned", 2),
        ("experiment=overhead dry_run=true", "planned", None),
        (f"-cd . experiment=few {SHORT}", "tables", None),
        (f"check ranks=2 -- {ROOT}/examples/scripts/toy.py", "checks", 1),
        ("network nodes=2", "record", None),
        ("contract backend=allreduce", "clauses", 7),
        ("doctor", "items", 13),
    ],
)
def test_every_command_gives_one_document(shell, line, field, count):
    result = shell(f"lockstep --json {line}")
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (found["exit_status"], found["error"]) == (result.returncode, None)
    assert len(found[field]) == count if count else found[field]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("keys", "status"), [(SHORT, 0), ("global_batch=100", 2)])
def test_under_torchrun_the_job_gives_one_document(shell, keys, status):
    torchrun = (
        f"{sys.executable} -m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    found = json.loads(shell(f"{torchrun} --nproc-per-node 2 --no-python lockstep --json {keys}").stdout)
    assert (found["exit_status"], bool(found["error"]), "record" in found) == (
        status,
        bool(status),
        not status,
    )
