"""Chooses each rank's device among those of its machine, and the transport between the ranks."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from bench import simulator
from bench.config.schema import Config
from bench.errors import BadInput
from bench.system import environment
from bench.system.gpus import Gpu, visible_gpus


@dataclass(frozen=True)
class Machine:
    """What one launcher may use. Containers and namespaces on one kernel have the same `id`."""

    id: str
    cpu: str
    cores: Sequence[int]
    gpus: Sequence[Gpu]


def this_machine() -> Machine:
    boot = hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes()).hexdigest()[:16]
    return Machine(boot, environment.machine()["cpu"], sorted(os.sched_getaffinity(0)), visible_gpus())


@dataclass(frozen=True)
class Placement:
    """The machine and the device of each worker, with notes for the record on how they were chosen."""

    launcher: str
    machines: Sequence[Machine]  # by worker process
    gpus: Sequence[Gpu]  # likewise; none on the CPU
    transport: str
    notes: Sequence[str] = ()

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def is_simulated(self) -> bool:
        return any(gpu.name == simulator.GPU_NAME for gpu in self.gpus)

    @property
    def shares_gpus(self) -> bool:
        return len(set(self.gpus)) < len(self.gpus)

    def uuid_of(self, process: int) -> str | None:
        return self.gpus[process].uuid if self.gpus else None

    def crowding(self, threads: int) -> tuple[int, int]:
        """Return the busy threads and the cores of the machine that is shortest of cores."""
        ranks = Counter(machine.id for machine in self.machines)
        cores = {one: len({core for m in self.machines if m.id == one for core in m.cores}) for one in ranks}
        return max(((ranks[one] * threads, cores[one]) for one in ranks), key=lambda pair: pair[0] / pair[1])


def place(
    config: Config, launcher: str, machines: Sequence[Machine], single_process: bool = False
) -> Placement:
    """Place the ranks, given each one's machine, or raise `BadInput`.

    A single process that plays all ranks gets the device that they would.
    """
    gpus, notes = _gpus_for(config, launcher, machines, single_process)
    if single_process:
        machines, gpus = machines[:1], gpus[:1]
    transport = _transport(config, launcher, gpus)
    views = {(machine.id, frozenset(machine.gpus)) for machine in machines}
    if transport == "nccl" and len(views) > len({machine.id for machine in machines}):
        notes.append(
            "Ranks on one machine see different GPUs, as under --gpus-per-task. NCCL may then fail with "
            "'invalid device ordinal', or go through host memory. Use --gpus-per-node."
        )
    placement = Placement(launcher, machines, gpus, transport, notes)
    if placement.is_simulated:
        notes.append("The GPUs were simulated on the CPU, so no time here says anything about real ones.")
    return placement


def _gpus_for(
    config: Config, launcher: str, machines: Sequence[Machine], single_process: bool
) -> tuple[list[Gpu], list[str]]:
    """Return each rank's GPU, or none at all. A note says why a GPU that is there goes unused."""
    is_auto = config.device == "auto"
    # Ranks that wait, or that stand for hosts of their own, would only queue for a GPU.
    prefers_cpu = config.transport != "nccl" and (config.paced or launcher == "emulated")
    if config.device == "cpu" or (is_auto and prefers_cpu):
        return [], []
    usable = [[gpu for gpu in machine.gpus if not gpu.obstacle] for machine in machines]
    if all(usable):
        gpus = _assign_gpus(usable)
        shared = next((gpu for gpu in gpus if gpu.is_exclusive and gpus.count(gpu) > 1), None)
        if not shared or (single_process and not is_auto):
            return gpus, []
        obstacle = f"{gpus.count(shared)} ranks would share {shared.name}, which is in exclusive mode"
    else:
        rank = usable.index([])
        if is_auto and any(usable):
            raise BadInput(f"device=auto is unclear: rank {rank} has no GPU, and others do. Use device=cpu.")
        if machines[rank].gpus:
            obstacle = machines[rank].gpus[0].obstacle
        elif is_auto:
            return [], []
        else:
            obstacle = f"torch finds no GPU for rank {rank}" if any(usable) else "torch finds no GPU"
    if is_auto:
        return [], [f"device=auto took the CPU: {obstacle}."]
    asked, fix = (f"gpus={config.gpus}", "gpus=0") if config.gpus else ("device=cuda", "device=cpu")
    raise BadInput(f"{asked} cannot be used: {obstacle}. Use {fix}, or see python -m bench doctor.")


def _assign_gpus(usable: Sequence[Sequence[Gpu]]) -> list[Gpu]:
    """Give each rank the least used of the GPUs that it sees. A rank with less choice goes first."""
    users = Counter[Gpu]()
    chosen = {}
    for rank in sorted(range(len(usable)), key=lambda rank: len(usable[rank])):
        chosen[rank] = min(usable[rank], key=users.__getitem__)
        users[chosen[rank]] += 1
    return [chosen[rank] for rank in range(len(usable))]


def _transport_obstacle(transport: str, launcher: str, gpus: Sequence[Gpu]) -> str | None:
    """Return why a transport cannot be used, or None if it can."""
    if transport == "nccl":
        if not dist.is_nccl_available():
            return f"torch {torch.__version__} was built without NCCL"
        if not gpus:
            return "it needs GPUs"
        if len(set(gpus)) < len(gpus):
            return f"{len(gpus)} ranks would share {len(set(gpus))} GPU(s)"
        if launcher == "emulated":
            return "it would go round the emulated links"
    if transport == "mpi":
        if not dist.is_mpi_available():
            return f"torch {torch.__version__} was built without MPI, as its wheels are"
        if launcher not in ("mpirun", "slurm"):
            return "its ranks must be started by mpirun or srun"
    return None


def _transport(config: Config, launcher: str, gpus: Sequence[Gpu]) -> str:
    if config.transport == "auto":
        if config.gpus and len(set(gpus)) < len(gpus):
            raise BadInput(
                f"gpus={config.gpus} with nodes={config.nodes} needs {len(gpus)} GPUs, and torch finds "
                f"{len(set(gpus))}. Use fewer, or let ranks share them with transport=gloo."
            )
        return "gloo" if _transport_obstacle("nccl", launcher, gpus) else "nccl"
    obstacle = _transport_obstacle(config.transport, launcher, gpus)
    if obstacle:
        raise BadInput(f"transport={config.transport} cannot be used: {obstacle}. Use transport=gloo.")
    return config.transport
