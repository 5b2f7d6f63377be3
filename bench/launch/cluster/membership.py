"""Whether another launcher started this process as one of a job's ranks, read from its variables."""

import os
import re
import socket
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from bench.errors import BadInput

LEAD, SERVICE, NODES, SERVERS = "LOCKSTEP_LEAD", "LOCKSTEP_SERVICE", "LOCKSTEP_NODES", "LOCKSTEP_SERVERS"
# Below torchrun's usual port, and below those that the kernel hands out.
_FIRST_PORT, _PORTS, _PORTS_TO_TRY = 20000, 9000, 8


@dataclass(frozen=True)
class Membership:
    """Each member is a launcher of its own, for one rank or one container. The first is the lead."""

    launcher: str
    job: str
    index: int | None  # None for a server host, and for a container that has yet to find the others
    members: int
    node: str  # the same for all members on one node
    lead_host: str
    ports: Sequence[int]  # the lead listens on the first that is free
    on_one_node: bool = False
    server_hosts: int = 0  # that are known to be coming

    @property
    def is_container(self) -> bool:
        """It is a whole node, forks as many ranks as asked, and finds the others under `lead_host`."""
        return self.launcher == "compose"


def detect(variables: Mapping[str, str]) -> Membership | None:
    def number(name: str, least: int = 0) -> int:
        if not re.fullmatch(r"\d+", variables.get(name, "")) or int(variables[name]) < least:
            raise BadInput(
                f"{name}={variables.get(name, '')} is not a whole number from {least} on. Set it to one."
            )
        return int(variables[name])

    def member(launcher: str, job: str, index: int | None, members: int, node: str, host: str) -> Membership:
        first = _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS
        found = Membership(launcher, job, index, members, node, host, range(first, first + _PORTS_TO_TRY))
        if variables.get(LEAD):
            host, port = host_and_port(variables[LEAD])
            found = replace(found, lead_host=host, ports=[port])
        if not found.lead_host:
            raise BadInput(f"Under {launcher}, set {LEAD}=HOST:PORT to rank 0's host and a free port on it.")
        return replace(found, server_hosts=number(SERVERS) if variables.get(SERVERS) else 0)

    hostname, master = socket.gethostname(), variables.get("MASTER_ADDR", "")
    if "RANK" in variables and "WORLD_SIZE" in variables and "MASTER_PORT" in variables:
        job = f"{variables.get('TORCHELASTIC_RUN_ID', '')}:{variables['MASTER_PORT']}"
        node = variables.get("GROUP_RANK", hostname)
        found = member("torchrun", job, number("RANK"), number("WORLD_SIZE", 1), node, master)
        return replace(found, on_one_node=variables.get("GROUP_WORLD_SIZE") == "1")
    if "OMPI_COMM_WORLD_RANK" in variables:
        rank, world = number("OMPI_COMM_WORLD_RANK"), number("OMPI_COMM_WORLD_SIZE", 1)
        alone = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(world)
        host = "127.0.0.1" if alone else master
        return replace(
            member("mpirun", variables.get("PMIX_NAMESPACE", ""), rank, world, hostname, host),
            on_one_node=alone,
        )
    # MPICH's launcher, Hydra, which Intel MPI and MVAPICH have too. It may use srun, so it comes first.
    is_slurms = "SLURM_STEP_NUM_TASKS" in variables
    if "MPI_LOCALNRANKS" in variables or ("PMI_RANK" in variables and not is_slurms):
        if "PMI_RANK" not in variables:
            raise BadInput("This mpirun does not tell a process its rank. Start it without -pmi-port.")
        rank, world = number("PMI_RANK"), number("PMI_SIZE", 1)
        alone = variables.get("MPI_LOCALNRANKS", variables.get("PMI_LOCAL_SIZE", "1")) == str(world)
        # It gives the job no id, yet two jobs on one host must not join each other.
        job = _proxy() if alone else f"{variables.get('SLURM_JOB_ID')}:{variables.get('MASTER_PORT')}"
        found = member("mpirun", job, rank, world, hostname, "127.0.0.1" if alone else master)
        return replace(found, on_one_node=alone)
    # A batch script has Slurm's other variables too. It, like a step of one task, just uses its machine.
    if is_slurms and (tasks := number("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_in_slurms_shell(variables):
        job = f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}"
        host = master or first_host(variables.get("SLURM_STEP_NODELIST", ""))
        found = member("slurm", job, number("SLURM_PROCID"), tasks, str(number("SLURM_NODEID")), host)
        return replace(found, on_one_node=variables.get("SLURM_STEP_NUM_NODES") == "1")
    if service := variables.get(SERVICE):
        return member("compose", service, None, number(NODES, 1), hostname, service)
    return None


def _proxy() -> str:
    """Return the id of the process that started all of this host's ranks, perhaps through a script."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if "pmi_proxy" in ancestor.name():
                return f"pmi_proxy {ancestor.pid}"
    return "pmi"


def _is_in_slurms_shell(variables: Mapping[str, str]) -> bool:
    """Whether this was typed into the shell of `srun --pty bash`, whose other tasks will never come.

    An `srun` typed there hands the variable on, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in variables:
        return False
    with suppress(KeyError, ValueError, psutil.Error):
        task = psutil.Process(int(variables["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    return True


def server_membership(lead: str | None, variables: Mapping[str, str]) -> Membership:
    if lead := lead or variables.get(LEAD):
        host, port = host_and_port(lead)
        return Membership("server", "", None, 0, "", host, [port])
    if (found := detect(variables)) and found.is_container:
        return found
    raise BadInput("A server needs the address that rank 0 prints. Run: python -m bench server HOST:PORT")


def host_and_port(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([\w.-]+):(\d+)", text.strip())
    if not match or not 0 < int(match[2]) < 2**16:
        raise BadInput(f"'{text}' is not the address of rank 0. Write HOST:PORT, such as node0:20500.")
    return match[1], int(match[2])


def first_host(hostlist: str) -> str:
    """Of one of Slurm's lists, such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hostlist).partition(",")[0]
