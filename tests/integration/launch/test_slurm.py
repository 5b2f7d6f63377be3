"""srun and sbatch, against a real slurmctld and two slurmd on emulated hosts. Slurm needs root."""

import os
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import launched_script
import pytest
import timed_script
from launched_script import hashes_in, plain_hash
from script_jobs import script_job
from support import LOSSLESS, LOSSY, ROOT, has_steps, mount_privately, until

from bench import records
from bench.config.links import Link
from bench.launch.emulation import emulated_network
from bench.system import namespaces

pytestmark = pytest.mark.cluster
CONFIG = """
ClusterName=test
SlurmctldHost=n0
AuthType=auth/none
CredType=cred/none
SlurmUser=root
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
StateSaveLocation={0}/state
SlurmctldPidFile={0}/slurmctld.pid
SlurmdSpoolDir={0}/spool-%n
SlurmdPidFile={0}/slurmd-%n.pid
NodeName=n0 CPUs=4
NodeName=n1 CPUs=3
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    """Starts a command on the first host."""
    assert os.geteuid() == 0, "slurmd must run as root"
    with (
        tempfile.TemporaryDirectory() as root,
        emulated_network([Link(f"n{n}", 10e9, 0) for n in (0, 1)]) as network,
    ):
        Path(root, "slurm.conf").write_text(CONFIG.format(root))
        Path(root, "hosts").write_text("127.0.0.1 localhost\n10.77.0.1 n0\n10.77.0.2 n1\n")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
        variables = os.environ | {
            "SLURM_CONF": f"{root}/slurm.conf",
            "PATH": path,
            "CUDA_VISIBLE_DEVICES": "",
        }

        def enter(host):
            # Not the user namespace, in which slurmd could not set a job's groups.
            namespaces.enter(network.spaces[host], namespaces.NEW_NET)
            namespaces.unshare(0x4000000)  # CLONE_NEWUTS
            socket.sethostname(f"n{host}")
            mount_privately("--bind", f"{root}/hosts", "/etc/hosts")

        def start(*command, host=0, **options):
            return subprocess.Popen(
                command, env=variables, preexec_fn=partial(enter, host), text=True, **options
            )

        daemons = [start("slurmctld", "-D"), start("slurmd", "-D"), start("slurmd", "-D", host=1)]
        try:
            until(
                lambda: (
                    start("sinfo", "-hNo", "%t", stdout=subprocess.PIPE).communicate()[0].split()
                    == ["idle"] * 2
                )
            )
            yield start
        finally:
            start("scancel", "--user=root").wait()
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()


def test_srun_runs_every_backend_on_uneven_nodes(slurm, train, tmp_path):
    line = "steps=4 batch_size=4 dataset.test_samples=0"
    backends = ",".join(["serial", *LOSSLESS, *LOSSY, "zero", "fsdp", "deepspeed"])
    sweep = f"python -m bench -m backend={backends} {line} out={tmp_path}/out"
    # Dealt out in turn, a node's tasks do not have neighbouring numbers.
    assert slurm("srun", "-N2", "-n7", "--distribution=cyclic", *sweep.split(), cwd=tmp_path).wait(600) == 0
    found = [records.read_record(folder) for folder in sorted(tmp_path.glob("out/0*"))]
    assert [record.verdict for record in found] == [
        "identical",
        *("identical" if name in ("bucketed", "byteps") else "equivalent" for name in LOSSLESS),
        *["approximate"] * 2,
        *["equivalent"] * 3,
    ]
    assert (found[1].environment["launcher"], found[1].environment["ranks_per_node"]) == ("slurm", [4, 3])
    assert (
        found[1].weights_sha256
        == train(f"backend=allreduce nproc_per_node=[4,3] {line}").record.weights_sha256
    )


def test_srun_runs_the_network_test_on_uneven_nodes(slurm, tmp_path):
    command = "srun -N2 -n3 python -m bench network out=out"
    assert slurm(*command.split(), cwd=tmp_path).wait(600) == 0
    found = records.read_json(tmp_path / "out" / records.NETWORK)
    assert [(host["name"], host["ranks"]) for host in found["hosts"]] == [("n0", 2), ("n1", 1)]
    assert (found["environment"]["launcher"], set(found["unchecked"])) == (
        "slurm",
        {"link", "latency", "compute"},
    )
    assert {row["wrong"] for row in found["collectives"]} == {0}


def test_the_sbatch_example_is_cancelled_cleanly_and_carried_on(slurm, train, tmp_path):
    line = "backend=byteps steps=400 checkpoint_every=20 dataset.test_samples=0"
    submit = ["sbatch", "--parsable", "--ntasks-per-node=1", ROOT / "examples/slurm.sbatch", *line.split()]
    job = slurm(*submit, cwd=tmp_path, stdout=subprocess.PIPE).communicate()[0].strip()
    folder = tmp_path / f"runs/slurm-{job}"
    until(lambda: has_steps(folder, 21))
    slurm("scancel", job).wait()
    until(lambda: records.read_record(folder).status != "running")
    assert records.read_record(folder).status == "interrupted"
    assert (
        slurm("srun", "-N2", "-n2", "python", "-m", "bench", f"resume={folder}", cwd=tmp_path).wait(600) == 0
    )
    record = records.read_record(folder)
    assert record.resumed[0].step >= 20
    assert record.weights_sha256 == train(line).record.weights_sha256


@pytest.mark.parametrize(("typed", "launcher"), [("", "local"), ("srun --overlap -n2", "slurm")])
def test_a_command_typed_into_an_interactive_shell_does_not_wait_for_its_tasks(
    slurm, tmp_path, typed, launcher
):
    command = f"{typed} python -m bench steps=2 timeout=30 dataset.test_samples=0 out=out; exit $?"
    ours, theirs = os.openpty()
    # As a shell that reads commands would, the tasks without a terminal end at once.
    shell = ("bash", "-c", f"[ -t 0 ] || exit 0; {command}")
    job = slurm(
        "srun", "-N1", "-n2", "--pty", *shell, cwd=tmp_path, stdin=theirs, stdout=theirs, stderr=theirs
    )
    assert job.wait(300) == 0, os.read(ours, 9999)
    record = records.read_record(tmp_path / "out")
    assert (record.environment["launcher"], record.verdict) == (launcher, "identical")


@pytest.mark.parametrize(
    ("placing", "layout"),
    [("-N1 -n2", [2]), ("-N2 -n4 --ntasks-per-node=2", [2, 2]), ("-N2 -n3 --distribution=cyclic", [1, 1, 1])],
)
def test_srun_runs_a_script_with_parallelize(slurm, tmp_path, placing, layout):
    with script_job() as job:
        script = ["env", f"TMPDIR={job.folder}", *launched_script.COMMAND, tmp_path, "bucketed", "byteps"]
        assert slurm("srun", *placing.split(), *script).wait(600) == 0
        assert not job.leftovers()
    assert hashes_in(tmp_path) == [plain_hash(layout)] * 2 * sum(layout)


def test_srun_runs_a_script_under_several_backends(slurm, tmp_path):
    sweep = f"python -m bench -m backend=ddp,bucketed,byteps steps=5 out=out -- {timed_script.__file__}"
    assert slurm("srun", "-N2", "-n2", *sweep.split(), cwd=tmp_path).wait(600) == 0
    found = [records.read_record(folder) for folder in sorted(tmp_path.glob("out/0*"))]
    expected = ("slurm", "consistent", timed_script.as_one_process(2, 5)[0])
    assert [(r.environment["launcher"], r.verdict, r.weights_sha256) for r in found] == [expected] * 3
