"""MPICH's mpirun as the launcher."""

import shutil
import subprocess
import sys

import pytest

from bench import records


@pytest.mark.cluster
@pytest.mark.skipif(not shutil.which("mpiexec.hydra"), reason="it needs MPICH's launcher")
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
