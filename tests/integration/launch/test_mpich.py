"""MPICH's mpirun as the launcher."""

import shutil
import subprocess
import sys

import launched_script
import pytest
from launched_script import hashes_in, plain_hash
from script_jobs import script_job

from bench import records

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not shutil.which("mpiexec.hydra"), reason="it needs MPICH's launcher"),
]


def test_two_jobs_on_one_host_each_train_with_their_own_ranks(tmp_path):
    command = ["mpiexec.hydra", "-n", "2", sys.executable, "-m", "bench", "steps=4", "dataset.test_samples=0"]
    jobs = [subprocess.Popen([*command, f"seed={seed}", f"out={seed}"], cwd=tmp_path) for seed in (1, 2)]
    assert [job.wait(600) for job in jobs] == [0, 0]
    for record in (records.read_record(tmp_path / str(seed)) for seed in (1, 2)):
        assert (record.verdict, record.world_size, record.environment["launcher"]) == (
            "identical",
            2,
            "mpirun",
        )


def test_mpirun_runs_a_script_with_parallelize(tmp_path, monkeypatch):
    command = ["mpiexec.hydra", "-n", "3", *launched_script.COMMAND, tmp_path, "bucketed", "byteps"]
    with script_job() as job:
        monkeypatch.setenv("TMPDIR", str(job.folder))
        assert (subprocess.call(command, timeout=600), job.leftovers()) == (0, [])
    assert hashes_in(tmp_path) == [plain_hash([3])] * 6
