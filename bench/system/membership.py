"""Finds out whether another launcher started this process as a member of a job, and where its lead is.

It imports no torch, so that bad input on a single machine is refused at once.
"""

import errno
import ipaddress
import os
import re
import socket
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from bench.errors import BadInput, RunFailure, not_one_of
from bench.system.processes import LOOPBACK, Deadline

LEAD, SERVICE, NODES, SERVERS = "LOCKSTEP_LEAD", "LOCKSTEP_SERVICE", "LOCKSTEP_NODES", "LOCKSTEP_SERVERS"
# Below torchrun's usual port, and below those that the kernel hands out.
_FIRST_PORT, _PORTS, _PORTS_TO_TRY = 20000, 9000, 8


@dataclass(frozen=True)
class Membership:
    """This process's place in a job. Each member is a launcher, for one rank or one container."""

    launcher: str
    job: str  # an id that keeps two jobs on one host apart
    index: int | None  # 0 leads. None is a server host, or a container that has yet to find the others
    members: int
    node: str  # the same for all members on one node
    lead_host: str
    on_one_node: bool = False
    ports: Sequence[int] = ()  # the lead listens on the first that is free
    server_hosts: int = 0  # that are known to be coming

    @property
    def is_container(self) -> bool:
        """Whether it is a whole node, forks any number of ranks, and finds the others under `lead_host`."""
        return self.launcher == "compose"


def detect(variables: Mapping[str, str]) -> Membership | None:
    """Return the membership that these variables give, or None if they are no launcher's."""
    # MPICH's launcher may itself use srun, so it is asked before Slurm.
    readers = (_under_torchrun, _under_open_mpi, _under_mpich, _under_slurm, _under_compose)
    found = next(filter(None, (read(variables) for read in readers)), None)
    if found is None:
        return None
    if variables.get(LEAD):
        host, port = _host_and_port(variables[LEAD])
        found = replace(found, lead_host=host, ports=[port])
    else:
        first = _FIRST_PORT + zlib.crc32(found.job.encode()) % _PORTS
        found = replace(found, ports=range(first, first + _PORTS_TO_TRY))
    if not found.lead_host:
        raise BadInput(
            f"Under {found.launcher}, set {LEAD}=HOST:PORT to rank 0's host and a free port on it."
        )
    return replace(found, server_hosts=_number(variables, SERVERS) if variables.get(SERVERS) else 0)


def server_membership(lead: str | None, variables: Mapping[str, str]) -> Membership:
    """Return the membership of a host that only serves. `lead` is the address that the user typed."""
    lead = lead or variables.get(LEAD)
    if lead:
        host, port = _host_and_port(lead)
        return Membership("server", "", None, 0, "", host, ports=[port])
    found = detect(variables)
    if found and found.is_container:
        return found
    raise BadInput("A server needs the address that rank 0 prints. Run: python -m bench server HOST:PORT")


def _under_torchrun(variables: Mapping[str, str]) -> Membership | None:
    if not {"RANK", "WORLD_SIZE", "MASTER_PORT"} <= variables.keys():
        return None
    job = f"{variables.get('TORCHELASTIC_RUN_ID', '')}:{variables['MASTER_PORT']}"
    rank, world = _number(variables, "RANK"), _number(variables, "WORLD_SIZE", 1)
    node = variables.get("GROUP_RANK", socket.gethostname())
    alone = variables.get("GROUP_WORLD_SIZE") == "1"
    return Membership("torchrun", job, rank, world, node, variables.get("MASTER_ADDR", ""), alone)


def _under_open_mpi(variables: Mapping[str, str]) -> Membership | None:
    if "OMPI_COMM_WORLD_RANK" not in variables:
        return None
    rank, world = _number(variables, "OMPI_COMM_WORLD_RANK"), _number(variables, "OMPI_COMM_WORLD_SIZE", 1)
    alone = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(world)
    host = LOOPBACK if alone else variables.get("MASTER_ADDR", "")
    job = variables.get("PMIX_NAMESPACE", "")
    return Membership("mpirun", job, rank, world, socket.gethostname(), host, alone)


def _under_mpich(variables: Mapping[str, str]) -> Membership | None:
    """Read the variables of MPICH's launcher, Hydra, which Intel MPI and MVAPICH have too."""
    has_own_pmi = "PMI_RANK" in variables and "SLURM_STEP_NUM_TASKS" not in variables  # srun sets it too
    if not (has_own_pmi or "MPI_LOCALNRANKS" in variables):
        return None
    if "PMI_RANK" not in variables:
        raise BadInput("This mpirun does not tell a process its rank. Start it without -pmi-port.")
    rank, world = _number(variables, "PMI_RANK"), _number(variables, "PMI_SIZE", 1)
    alone = variables.get("MPI_LOCALNRANKS", variables.get("PMI_LOCAL_SIZE", "1")) == str(world)
    # It gives the job no id, yet two jobs on one host must not join each other.
    job = _pmi_proxy() if alone else f"{variables.get('SLURM_JOB_ID')}:{variables.get('MASTER_PORT')}"
    host = LOOPBACK if alone else variables.get("MASTER_ADDR", "")
    return Membership("mpirun", job, rank, world, socket.gethostname(), host, alone)


def _under_slurm(variables: Mapping[str, str]) -> Membership | None:
    # A batch script has Slurm's other variables too. It, like a step of one task, just uses its machine.
    if "SLURM_STEP_NUM_TASKS" not in variables:
        return None
    tasks = _number(variables, "SLURM_STEP_NUM_TASKS", 1)
    if tasks == 1 or _is_in_slurms_shell(variables):
        return None
    job = f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}"
    rank, node = _number(variables, "SLURM_PROCID"), _number(variables, "SLURM_NODEID")
    host = variables.get("MASTER_ADDR") or first_host(variables.get("SLURM_STEP_NODELIST", ""))
    alone = variables.get("SLURM_STEP_NUM_NODES") == "1"
    return Membership("slurm", job, rank, tasks, str(node), host, alone)


def _under_compose(variables: Mapping[str, str]) -> Membership | None:
    service = variables.get(SERVICE)
    if not service:
        return None
    return Membership("compose", service, None, _number(variables, NODES, 1), socket.gethostname(), service)


def _number(variables: Mapping[str, str], name: str, least: int = 0) -> int:
    text = variables.get(name, "")
    if not text.isdecimal() or int(text) < least:
        raise BadInput(f"{name}={text} is not a whole number from {least} on. Set it to one.")
    return int(text)


def _pmi_proxy() -> str:
    """Return the id of the process that started all of this host's ranks, perhaps through a script."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if "pmi_proxy" in ancestor.name():
                return f"pmi_proxy {ancestor.pid}"
    return "pmi"


def _is_in_slurms_shell(variables: Mapping[str, str]) -> bool:
    """Return whether this was typed into the shell of `srun --pty bash`, whose other tasks will never come.

    An `srun` typed there hands the variable on, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in variables:
        return False
    with suppress(KeyError, ValueError, psutil.Error):
        task = psutil.Process(int(variables["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    return True


def _host_and_port(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([\w.-]+):(\d+)", text.strip())
    if not match or not 0 < int(match[2]) < 2**16:
        raise BadInput(f"'{text}' is not the address of rank 0. Write HOST:PORT, such as node0:20500.")
    return match[1], int(match[2])


def first_host(hostlist: str) -> str:
    """Return the first host of one of Slurm's lists, such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hostlist).partition(",")[0]


def discover_containers(membership: Membership, timeout: float) -> Membership:
    """Number the containers by the addresses that their service's name gives. The lowest leads."""
    deadline = Deadline(timeout, longest_gap=timeout / 4)  # a look-up blocks
    while len(found := resolved(membership.lead_host)) != membership.members:
        if deadline.has_passed() or len(found) > membership.members:
            raise RunFailure(
                f"The name {membership.lead_host} gives {len(found)} containers, where {NODES} is "
                f"{membership.members}. See that just that many start, or raise timeout."
            )
        time.sleep(0.2)
    local = {address for addresses in cards().values() for address in addresses}
    index = next((index for index, address in enumerate(found) if address in local), None)
    return replace(membership, index=index, node=str(index), lead_host=found[0])


def listen(address: str, ports: Sequence[int]) -> socket.socket:
    """Listen, as rank 0, on the first of the ports that is free."""
    try:
        return socket.create_server((address, ports[0]), backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and len(ports) > 1:
            return listen(address, ports[1:])
        raise BadInput(
            f"Rank 0 cannot listen on port {ports[0]}: {os.strerror(error.errno or 0)}. "
            f"Set {LEAD}=HOST:PORT on every host, with a port that is free."
        ) from error


def resolved(name: str) -> list[str]:
    """Return the IPv4 addresses of a name in their order, or none if it cannot be looked up."""
    with suppress(OSError):
        return sorted(set(socket.gethostbyname_ex(name)[2]), key=ipaddress.ip_address)
    return []


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def cards() -> dict[str, list[str]]:
    """Return the IPv4 addresses of each network card that has any."""
    every = psutil.net_if_addrs().items()
    found = {name: [a.address for a in entries if a.family == socket.AF_INET] for name, entries in every}
    return {name: addresses for name, addresses in found.items() if addresses}


def card_of(address: str) -> str:
    for name, addresses in cards().items():
        if address in addresses:
            return name.partition(":")[0]
    raise BadInput(f"The other hosts know this one as {address}, which none of its cards has. Set interface.")


def chosen_address(interface: str | None) -> str | None:
    """Return the address of the card that the user named, to Lockstep or else to gloo."""
    name = interface or os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if name and name not in cards():
        raise not_one_of("interface" if interface else "GLOO_SOCKET_IFNAME", name, cards())
    return cards()[name][0] if name else None
