"""Hydra's flags, and its tab completion."""

import logging

import pytest
import yaml
from reporting import run_here
from support import exhaustive

from bench.cli.commands import COMMANDS
from bench.cli.completion import candidates


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("hydra/launcher=submitit_slurm", "srun"),
        ("hydra/sweeper=optuna", "Use -m"),
        ("hydra.job.chdir=true", "out=DIR"),
        ("hydra.sweep.subdir=x", "hydra.sweep.dir"),
        ("hydra.run.dir=x -m", "Use hydra.sweep.dir"),
        ("hydra.run.dir=x out=y", "Leave one of them out"),
        ("hydra.run.dir=${nope}", "'nope' not found"),
        ("check hydra.run.dir=x -- a.py", "Did you mean out?"),
        ("~backend", "backend=NAME"),
        ("~clp", "Did you mean clip?"),
        ("~seed=5", "seed=1234"),
        ("~model.args.width", "no such argument"),
        ("--resolve", "--cfg job"),
        ("--cfg job -p backnd", "Did you mean backend?"),
        ("-cn nope", "--config-dir"),
        ("-sc install=csh", "install=bash"),
        ("--experimental-rerun config.pickle", "replay=DIR"),
    ],
)
def test_what_cannot_be_honoured_says_what_to_use(refusal, line, fix):
    message = refusal(line)
    assert fix in message
    assert message.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("-c job -p lr --resolve optimizer=adamw", "0.001\n"),
        ("-m -c job --package seed seed=1,2", "1\n---\n2\n"),
        ("-c job -p scheduler", "# @package scheduler\nname: ''\nfactory: null\nargs: null\n"),
        ("-c hydra -p hydra.run.dir hydra.run.dir=${seed}", "${seed}\n"),
        ("-c all -p hydra.run.dir hydra.run.dir=a${seed} --resolve", "a1234\n"),
    ],
)
def test_a_package_is_one_part_of_the_config(tmp_path, line, printed):
    assert run_here(*line.split(), cwd=tmp_path) == (0, printed)


@pytest.mark.parametrize(
    "flags", ["-cp mine", *map(exhaustive, ["-cd mine -cn config", "--config-name mine/config.yaml"])]
)
def test_a_printed_config_serves_as_a_primary_one(tmp_path, flags):
    _, printed = run_here("--cfg", "job", "backend=zero", "optimizer=adamw", "steps=7", cwd=tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text(printed)
    assert run_here(*flags.split(), "--cfg", "job", cwd=tmp_path) == (0, printed)


def test_info_names_the_users_folder_and_the_options_and_ends_in_the_config(tmp_path):
    handlers = logging.getLogger().handlers[:]
    status, printed = run_here("-cd", ".", "--info", "backend=zero", "label=a,b", cwd=tmp_path)
    assert (status, f"file://{tmp_path}" in printed, "backend/zero" in printed) == (0, True, True)
    assert yaml.safe_load(printed.rpartition("******\n")[2])["label"] == "a,b"
    assert logging.getLogger().handlers == handlers


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("pre", ["predict"]),
        ("nodes=2 pre", []),
        ("backend=bu", ["backend=bucketed"]),
        ("-m backend=ddp,ho", ["backend=ddp,horovod"]),
        ("backend.bu", ["backend.bucket_mb="]),
        ("shuffle=", ["shuffle=false", "shuffle=true"]),
        ("~cli", ["~clip"]),
        ("check twin", ["twin_args="]),
        ("network lin", ["link=", "link_delay="]),
        ("doctor --b", ["--build"]),
        ("--cfg h", ["hydra"]),
        ("-cd mine experiment=sm", ["experiment=small"]),
        ("resume=mi", ["resume=mine/"]),
        ("report mine/", ["mine/experiment/"]),
        ("check -- ", ["mine/"]),
    ],
)
def test_a_tab_offers_commands_keys_choices_and_paths(tmp_path, monkeypatch, line, offered):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/small.yaml").touch()
    (tmp_path / "$(date)").touch()  # which the shell would run
    monkeypatch.chdir(tmp_path)
    assert candidates(f"lockstep {line}", COMMANDS) == offered


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_is_installed_for_the_console_script(tmp_path, shell):
    status, printed = run_here("-sc", f"install={shell}", cwd=tmp_path)
    last = printed.strip().splitlines()[-1].split()
    assert (status, "complete" in last, "lockstep" in last) == (0, True, True)
