"""Which job a process belongs to, by the variables that each launcher sets."""

import os

import pytest

from bench.errors import BadInput
from bench.system.membership import detect, first_host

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


@pytest.mark.parametrize(
    ("hostlist", "first"),
    [("gpu[07-09,12],cpu1", "gpu07"), ("a,b", "a"), ("rack[2-3]n[01,05]", "rack2n01"), ("solo", "solo")],
)
def test_slurms_first_host_leads(hostlist, first):
    assert first_host(hostlist) == first


def test_a_batch_script_without_srun_runs_on_its_own_machine():
    assert detect({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None


def test_a_shell_of_srun_is_no_rank_but_a_task_that_inherits_its_variables_is():
    step = {
        "SLURM_STEP_NUM_TASKS": "4",
        "SLURM_PROCID": "0",
        "SLURM_NODEID": "0",
        "SLURM_STEP_NODELIST": "n0",
    }
    shell = step | {"SLURM_PTY_PORT": "4242"}
    assert detect(shell) is None
    assert detect(shell | {"SLURM_TASK_PID": str(os.getpid())}) == detect(step) != None  # noqa: E711


TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "GROUP_RANK": "1", "MASTER_ADDR": "n0", "MASTER_PORT": "29500"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
SRUN = {
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "1",
    "SLURM_STEP_NODELIST": "n[0-1]",
}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, ("torchrun", 3, 4, "n0", False)),
        (SRUN | TORCHRUN, ("torchrun", 3, 4, "n0", False)),
        (OPEN_MPI, ("mpirun", 3, 4, "127.0.0.1", True)),
        (SRUN, ("slurm", 3, 4, "n0", False)),
        (SRUN | {"PMI_RANK": "3", "MASTER_ADDR": "other"}, ("slurm", 3, 4, "other", False)),
        ({"LOCKSTEP_SERVICE": "worker", "LOCKSTEP_NODES": "4"}, ("compose", None, 4, "worker", False)),
    ],
)
def test_each_launchers_variables_give_the_member_and_its_lead(variables, expected):
    found = detect(variables)
    assert (found.launcher, found.index, found.members, found.lead_host, found.on_one_node) == expected
    assert (len(found.ports), 20000 <= min(found.ports) <= max(found.ports) <= 29007) == (8, True)
    chosen = detect(variables | {"LOCKSTEP_LEAD": "boss:1234", "LOCKSTEP_SERVERS": "2"})
    assert (chosen.lead_host, list(chosen.ports), chosen.server_hosts) == ("boss", [1234], 2)


@pytest.mark.parametrize(
    "wrong", [{"RANK": "-1"}, {"WORLD_SIZE": "0"}, {"RANK": ""}, {"LOCKSTEP_LEAD": "n0"}]
)
def test_a_variable_that_makes_no_sense_is_bad_input(wrong):
    with pytest.raises(BadInput, match=r"whole number|HOST:PORT"):
        detect(TORCHRUN | wrong)
