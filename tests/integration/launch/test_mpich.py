"""The variables of MPICH's and Intel's mpirun."""

import shutil
import subprocess
import sys

import pytest

from bench import records
from bench.errors import BadInput
from bench.launch.cluster.membership import detect

# As MPICH 5.0.2's launcher sets them for the second of two ranks on one host.
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "PMI_FD": "11", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"}
SLURM = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_NODEID": "0"}


@pytest.mark.parametrize("others", [{}, SLURM])
def test_its_ranks_make_one_job_also_inside_a_step_of_slurms(others):
    found = detect(HYDRA | others)
    assert (found.launcher, found.index, found.members, found.lead_host) == ("mpirun", 1, 2, "127.0.0.1")


def test_across_hosts_it_needs_the_address_of_rank_0():
    spread = HYDRA | {"MPI_LOCALNRANKS": "1"}
    with pytest.raises(BadInput, match="rank 0's host"):
        detect(spread)
    found = detect(spread | {"MASTER_ADDR": "node0"})
    assert (found.lead_host, found.on_one_node) == ("node0", False)


def test_the_pmi_variables_of_a_lone_slurm_task_make_no_cluster():
    assert detect(SLURM | {"PMI_RANK": "0", "PMI_SIZE": "1"}) is None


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
