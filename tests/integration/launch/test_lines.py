"""Launch lines run with their real launchers, and the workers only print how they were started."""

import json
import shlex
import subprocess
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from support import until

from bench.errors import BadInput, RunFailure
from bench.launch.script.devices import Devices
from bench.launch.script.launch import Relaunch, Role, Script, try_sandbox
from bench.launch.script.line import most_ranks
from bench.launch.script.starting import launched
from bench.launch.script.supervisor import LaunchState, Supervisor
from bench.probe.lines.messages import RANKS

REPORT = """
import json, os, sys
print(json.dumps({"arguments": sys.argv[1:], "folder": os.getcwd(), "variables": dict(os.environ)}))
"""
ROLES = [Role(RANKS, "builtins:len"), Role("alone", "builtins:len", arguments=["--one"])]


@dataclass
class Outcome:
    workers: dict  # what each has printed, by its name
    notes: str
    launches: int

    def each(self, variable):
        return {name: worker["variables"].get(variable) for name, worker in self.workers.items()}

    @property
    def arguments(self):
        return {name: worker["arguments"] for name, worker in self.workers.items()}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a line to the end of its workers, in a folder with report.py and any other `files`."""
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    for folder in (work, scratch):
        folder.mkdir()
    (work / "report.py").write_text(REPORT)
    monkeypatch.chdir(work)

    def follow(line, files=(), ranks=None, has_sandbox=True):
        for name, text in dict(files).items():
            (work / name).write_text(textwrap.dedent(text))
        preparations = try_sandbox(scratch, False, False) if has_sandbox else None
        script = Script(shlex.split(line), ranks or 2, Devices(), 300, False, preparations, scratch)
        script = replace(script, insists_on_ranks=ranks is not None)
        for launches in (1, 2, 3):
            try:
                with launched(script, ROLES, tmp_path / "logs") as launch:
                    return Outcome(reports_of(launch), " ".join(launch.notes), launches)
            except Relaunch:
                continue
        raise AssertionError("it is launched again and again")

    return follow


def reports_of(launch):
    supervisor = Supervisor(launch, print)

    def has_ended():
        supervisor.look()
        has_exited = supervisor.state(steps=1) == LaunchState.EXITED
        return has_exited and supervisor.statuses["alone"].exitcode is not None

    until(has_ended)
    return {name: json.loads(launch.log_of(name).splitlines()[-1]) for name in supervisor.statuses}


def test_a_shell_script_leads_through_the_real_launcher_to_its_workers(follow):
    shell = """
        set -e
        export PYTHONPATH=$PWD/library CUDA_VISIBLE_DEVICES=4,5 WANDB_MODE=online RANK=1 WORLD_SIZE=3
        mkdir made && cd made
        python -c "open('written.py', 'w').write(open('../report.py').read())"
        python -m torch.distributed.launch --nnodes $WORLD_SIZE --node_rank $RANK --nproc_per_node 1 \\
            --master_addr 127.0.0.9 --max_restarts 5 written.py "$@" 2>&1 | tee log.txt
        torchrun --nproc_per_node 2 second.py
    """
    outcome = follow("COLOUR=red bash run.sh --its own", {"run.sh": shell})
    assert outcome.arguments == {
        **{f"rank{rank}": [f"--local-rank={rank}", "--its", "own"] for rank in range(3)},
        "alone": ["--local-rank=0", "--its", "own", "--one"],
    }
    assert outcome.each("RANK") == {"rank0": "0", "rank1": "1", "rank2": "2", "alone": "0"}
    assert outcome.each("WORLD_SIZE") == {"rank0": "3", "rank1": "3", "rank2": "3", "alone": "1"}
    for worker in outcome.workers.values():
        given = worker["variables"]
        assert worker["folder"] == str(Path.cwd() / "made")
        assert (given["COLOUR"], given["WANDB_MODE"], given["CUDA_VISIBLE_DEVICES"]) == (
            "red",
            "disabled",
            "",
        )
        assert given["PYTHONPATH"].split(":")[-1] == str(Path.cwd() / "library")
    assert "up to its first launch, and no further: 3 ranks of `python written.py" in outcome.notes
    assert "for 3 nodes" in outcome.notes
    assert outcome.launches == 1
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("line", "ranks", "count"),
    [
        ("horovodrun -np 3 -H a:2,b:1 --network-interface test python report.py", None, 3),
        ("mpirun -np 8 -x A=b python report.py", 2, 2),
        ("'DMLC_ROLE=server bpslaunch & NVIDIA_VISIBLE_DEVICES=4,5,6 bpslaunch python report.py'", None, 3),
    ],
)
def test_a_launcher_that_only_repeats_a_command_need_not_be_installed(follow, line, ranks, count):
    outcome = follow(line, ranks=ranks)
    assert outcome.arguments == {**{f"rank{rank}": [] for rank in range(count)}, "alone": ["--one"]}
    assert ("asks for 8 ranks, but ranks=2 won" in outcome.notes) == (ranks is not None)


@pytest.mark.parametrize("has_sandbox", [True, False])
def test_the_ranks_of_a_shells_own_loop_keep_their_own_arguments(follow, has_sandbox):
    shell = "for r in 0 1; do PYTHONPATH=. LOCAL_RANK=$r WORLD_SIZE=2 python report.py --seed 1$r & done"
    outcome = follow("run.sh", {"run.sh": shell}, has_sandbox=has_sandbox)
    seeds = {"rank0": ["--seed", "10"], "rank1": ["--seed", "11"], "alone": ["--seed", "10", "--one"]}
    assert outcome.arguments == seeds


def test_a_secret_that_the_line_sets_is_masked_wherever_it_is_echoed(follow, tmp_path):
    shell = "export HUB_PASSWORD=correct-horse-7; mpirun -np 2 python train.py --api-key battery-staple-9"
    source = "import os, sys; print('I have', os.environ['HUB_PASSWORD'], sys.argv[2]); import report"
    outcome = follow("run.sh", {"run.sh": shell, "train.py": source})
    written = outcome.notes + "".join(log.read_text() for log in (tmp_path / "logs").iterdir())
    assert "I have" in written
    assert "horse" not in written
    assert "staple" not in written


def test_the_rank_that_fails_is_blamed(follow, tmp_path):
    source = "import os, signal; 1 / (1 - int(os.environ['RANK'])); signal.pause()"
    with pytest.raises(RunFailure, match="rank1 failed: ZeroDivisionError"):
        follow("'mpirun -n 2 python train.py | cat'", {"train.py": source})
    assert "Traceback" not in (tmp_path / "logs/rank0.log").read_text()


@pytest.mark.parametrize(
    ("shell", "error", "words"),
    [
        ("echo nothing", RunFailure, "had neither started ranks nor trained"),
        ("no-such-launcher train.py", RunFailure, "exited with status 127, before it started any rank"),
        ("srun python report.py", BadInput, "calls srun"),
        ("horovodrun -np 1 python report.py", BadInput, "one process.* ranks=2"),
        (f"horovodrun -np {most_ranks() + 1} python report.py", BadInput, "cores and memory .* ranks=2"),
        ("for lr in 1 2; do mpirun -np 2 python waits.py $lr & done", BadInput, "several jobs"),
    ],
)
def test_a_line_that_leads_to_no_ranks_says_why(follow, shell, error, words):
    with pytest.raises(error, match=words):
        follow("bash run.sh", {"run.sh": shell, "waits.py": "import signal; signal.pause()"})


def test_another_environments_python_may_help_but_not_train(follow, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    other = tmp_path / "other/bin/python"
    outcome = follow(f"'mpirun -np $({other} -c \"print(3)\") python report.py'")
    assert len(outcome.workers) == 3 + 1
    with pytest.raises(BadInput, match=f"begin the command with {other} -m bench"):
        follow(f"{other} -c 'import torch'")


def test_a_script_for_torchrun_that_is_started_alone_needs_ranks(follow):
    files = {"train.py": "import os; os.environ['LOCAL_RANK']\nimport report"}
    with pytest.raises(BadInput, match=r"one process, under train\.py.* ranks=2"):
        follow("python train.py", files)
    outcome = follow("'python report.py && python train.py'", files, ranks=3)
    assert outcome.each("RANK") == {"rank0": "0", "rank1": "1", "rank2": "2", "alone": "0"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("count", "ranks", "expected"), [("gpu", None, 2), ("auto", None, 2), ("64", 3, 3)])
def test_torchrun_starts_as_many_as_are_wanted(follow, count, ranks, expected):
    outcome = follow(f"torchrun --standalone --nproc-per-node={count} -m report -- --its", ranks=ranks)
    assert outcome.arguments == {
        **{f"rank{r}": ["--its"] for r in range(expected)},
        "alone": ["--its", "--one"],
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("config", "variable", "value"),
    [
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}", "FSDP_VERSION", "2"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}",
            "ACCELERATE_DEEPSPEED_ZERO_STAGE",
            "3",
        ),
        (
            "distributed_type: MULTI_CPU\nuse_cpu: true\nmixed_precision: bf16",
            "ACCELERATE_MIXED_PRECISION",
            "bf16",
        ),
    ],
)
def test_accelerate_translates_its_config_for_both_sides(follow, config, variable, value):
    cluster = "num_processes: 4\nnum_machines: 2\nmachine_rank: 1\nmain_process_ip: 127.0.0.9\n"
    files = {"config.yaml": f"compute_environment: LOCAL_MACHINE\n{cluster}{config}"}
    outcome = follow("accelerate launch --config_file config.yaml report.py", files)
    assert outcome.each(variable) == dict.fromkeys(["rank0", "rank1", "rank2", "rank3", "alone"], value)
    assert outcome.arguments["alone"] == ["--one"]
    assert "for 2 nodes" in outcome.notes


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "count"), [("--hostfile hosts --exclude b:0", 3), ("--include localhost:4,5,6", 3), ("", 2)]
)
def test_deepspeed_starts_all_its_hosts_ranks_here(follow, options, count):
    outcome = follow(f"deepspeed {options} report.py --its", {"hosts": "a slots=2\nb slots=2"})
    assert outcome.arguments == {
        **{f"rank{rank}": [f"--local_rank={rank}", "--its"] for rank in range(count)},
        "alone": ["--local_rank=0", "--its", "--one"],
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize(("line", "launches"), [("python outer.py", 1), ("outer.py", 2)])
def test_a_program_may_write_a_script_and_call_torchrun_on_it(follow, line, launches):
    outer = """
        import shutil, subprocess, sys, tempfile
        script = shutil.copy("report.py", tempfile.mkdtemp())
        subprocess.run([sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "3", script])
    """
    outcome = follow(line, {"outer.py": outer})
    assert (len(outcome.workers), outcome.launches) == (3 + 1, launches)


@pytest.mark.exhaustive
def test_lightning_is_started_on_the_ranks_that_it_asks_for(follow):
    source = """
        import os
        os.mkdir("once" + os.environ.get("RANK", "0"))
        if "RANK" not in os.environ:
            import lightning
            lightning.Fabric(accelerator="gpu", devices=[4, 5, 6])
        import report
    """
    outcome = follow("python train.py", {"train.py": source})
    assert outcome.each("WORLD_SIZE") == {"rank0": "3", "rank1": "3", "rank2": "3", "alone": "1"}


@pytest.mark.exhaustive
def test_a_python_that_is_kept_from_the_probe_is_refused(follow):
    with pytest.raises(BadInput, match="keeps Lockstep out"):
        follow(
            "python -S -E train.py",
            {"train.py": "import site, signal; site.main(); import torch; signal.pause()"},
            has_sandbox=False,
        )
