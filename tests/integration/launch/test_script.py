"""A script is launched and supervised with a listener of the test's own: no twin, and no verdict."""

import json
import textwrap

import pytest
from support import until

from bench.errors import RunFailure
from bench.launch.script.devices import Devices
from bench.launch.script.launch import Role, Script, try_sandbox
from bench.launch.script.starting import launched
from bench.launch.script.supervisor import LaunchState, Supervisor
from bench.probe.lines.messages import RANKS

LISTENER = """
    import json, os, pathlib

    def install(settings):
        heard = [settings["side"], settings["ranks"], settings["colour"], os.environ["RANK"]]
        name = os.environ["LOCKSTEP_PROCESS"]
        pathlib.Path(settings["mailbox"], f"heard.{name}").write_text(json.dumps(heard))
"""


@pytest.fixture
def script_of(tmp_path, monkeypatch):
    """Makes a script for two ranks. An empty module stands for torch, whose import starts the listener."""
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    for folder in (work, scratch, tmp_path / "library"):
        folder.mkdir()
    (tmp_path / "library/listener.py").write_text(textwrap.dedent(LISTENER))
    (tmp_path / "library/torch.py").write_text("def save(): ...")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "library"))
    monkeypatch.chdir(work)

    def script_of(source, timeout=300):
        (work / "train.py").write_text(f"import os, signal, sys, torch\n{source}")
        return Script(["train.py"], 2, Devices(), timeout, False, try_sandbox(scratch, False, False), scratch)

    return script_of


def final_state(launch):
    supervisor = Supervisor(launch, print)
    while True:
        supervisor.look()
        state = supervisor.state(steps=1)
        if state != LaunchState.RUNNING:
            return state
        supervisor.wait()


@pytest.mark.quick
def test_each_process_starts_the_listener_with_its_roles_settings(script_of, tmp_path):
    script = script_of("open('best.pt', 'w'); print(*sys.argv[1:])")
    roles = [
        Role(RANKS, "listener:install", {"colour": "red"}, ["--all"]),
        Role("alone", "listener:install", {"colour": "blue"}, ["--one"]),
    ]
    with launched(script, roles, tmp_path / "logs") as launch:
        assert final_state(launch) == LaunchState.EXITED
        until(lambda: all(status.exitcode == 0 for status in launch.processes.statuses()))
        heard = {path.suffix: json.loads(path.read_text()) for path in launch.mailbox.folder.glob("heard.*")}
    assert heard == {
        ".rank0": ["rank", 2, "red", "0"],
        ".rank1": ["rank", 2, "red", "1"],
        ".alone": ["alone", 1, "blue", "0"],
    }
    logs = {path.stem: path.read_text() for path in (tmp_path / "logs").iterdir()}
    assert logs == {"rank0": "--all\n", "rank1": "--all\n", "alone": "--one\n"}
    assert not (tmp_path / "work/best.pt").exists()


@pytest.mark.parametrize(
    ("source", "timeout", "error"),
    [
        ("1 / (1 - int(os.environ['RANK'])); signal.pause()", 300, "rank1 failed: ZeroDivisionError"),
        ("signal.pause()", 0.5, "no update in timeout=0.5 seconds.* No rank has called init_process_group"),
    ],
)
def test_a_failure_or_a_stall_is_raised(script_of, tmp_path, source, timeout, error):
    roles = [Role(RANKS, "listener:install", {"colour": "red"})]
    with (
        launched(script_of(source, timeout), roles, tmp_path / "logs") as launch,
        pytest.raises(RunFailure, match=error),
    ):
        final_state(launch)
