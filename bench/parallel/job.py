"""Joins the job of somebody's script, which no launcher of ours has started.

The script's own default process group is used if it has one. Otherwise it is made from the variables of
torchrun, Slurm or mpirun, and without any of those the process is a job of one rank.
"""

import itertools
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from bench.errors import BadInput
from bench.parallel import roll_call
from bench.parallel.engine import EngineConfig
from bench.parallel.roll_call import Seat
from bench.probe.private.distributed import default_store
from bench.probe.private.groups import skip_group_names, timeout_of
from bench.system import collectives, membership
from bench.system.devices import Cpu, Cuda
from bench.system.processes import at_exit, is_ending_with_error

_MOST_GROUPS = 100_000  # under one default group


@dataclass(frozen=True)
class Job:
    """This process's place among a script's ranks."""

    options: EngineConfig  # the layout, the transport, the device and the timeout
    group: dist.ProcessGroup  # over gloo, for bookkeeping that must not meet the script's own collectives
    address: str  # at which the other ranks reach this one
    hostnames: tuple[str, ...]  # by rank


# By the default group and the type of device. A group that the script has destroyed takes its jobs with it.
_jobs: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Job]] = weakref.WeakKeyDictionary()


def join(device: torch.device) -> Job:
    """Return the job, for a model on `device`. Every rank must call it, and later calls give the same job."""
    if device.type not in ("cpu", "cuda"):
        raise BadInput(f"The model is on {device}. Move it to the CPU or to a CUDA GPU first.")
    if not dist.is_initialized():
        seats = _make_default_group(device)
    elif device.type in _jobs.get(_world(), {}):
        return _jobs[_world()][device.type]
    else:
        seats = _meet_in_default_group(device)
    rank, timeout = dist.get_rank(), _timeout(device)
    group = collectives.new_group("gloo", timeout=timeout)
    transport = _transport(device)
    if transport == "nccl":
        _refuse_shared_gpus(seats)
    options = EngineConfig(
        ranks=range(rank, rank + 1),
        ranks_per_node=ranks_per_node(seats),
        transport=transport,
        device=Cuda() if device.type == "cuda" else Cpu(),
        timeout=timeout,
        has_network=len({seat.network for seat in seats}) > 1,
    )
    job = Job(options, group, roll_call.own_address(seats, rank), tuple(seat.hostname for seat in seats))
    _jobs.setdefault(_world(), {})[device.type] = job
    return job


def ranks_per_node(seats: Sequence[Seat]) -> tuple[int, ...]:
    """Return the lengths of the runs of ranks that share a host, and that the launcher calls one node."""
    runs = itertools.groupby(seats, key=lambda seat: (seat.network, seat.hostname, seat.node))
    return tuple(len(list(run)) for _, run in runs)


def _make_default_group(device: torch.device) -> list[Seat]:
    timeout = dist.default_pg_timeout
    member = membership.detect(os.environ)
    if member and member.index is not None and member.members > 1:
        rank, ranks, store = member.index, member.members, roll_call.open_store(member, timeout)
    elif os.environ.get("WORLD_SIZE", "1") == "1":
        rank, ranks, store = 0, 1, dist.HashStore()
    else:  # each rank would train alone, and nobody would notice
        raise BadInput(
            f"WORLD_SIZE={os.environ['WORLD_SIZE']} is set without RANK or MASTER_PORT. Set those and "
            "MASTER_ADDR, as torchrun does, or call torch.distributed.init_process_group first."
        )
    uses_nccl = device.type == "cuda" and dist.is_nccl_available()
    seats, earlier = _meet(store, rank, ranks, device if uses_nccl else None, timeout)
    unused = dist.PrefixStore(f"lockstep/group{earlier}", store)
    backend = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo"
    dist.init_process_group(backend, store=unused, rank=rank, world_size=ranks, timeout=timeout)
    made = weakref.ref(_world())

    def destroy() -> None:
        # NCCL warns of a group that is left, but after an error it could wait for ranks that never come.
        if dist.is_initialized() and _world() is made() and not is_ending_with_error():
            dist.destroy_process_group()

    at_exit(destroy)
    return seats


def _meet_in_default_group(device: torch.device) -> list[Seat]:
    if "mpi" in _transports().values():
        raise BadInput(
            "A process group over MPI has no store in which the ranks could meet. Leave "
            "init_process_group out, or use its backend gloo or nccl: mpirun can still start the ranks."
        )
    gpu = device if _transport(device) == "nccl" else None
    if "cpu" in _transports():
        dist.all_reduce(torch.zeros(1, device="cpu"))  # Unlike the store, this notices a rank that has died.
    seats, earlier = _meet(default_store(), dist.get_rank(), dist.get_world_size(), gpu, _timeout(device))
    # torch numbers the groups anew under each default group. In a store that has served one before, ours
    # would read the addresses of their namesakes, and hang.
    skip_group_names(earlier * _MOST_GROUPS)
    return seats


def _meet(
    store: dist.Store, rank: int, ranks: int, gpu: torch.device | None, timeout: timedelta
) -> tuple[list[Seat], int]:
    """Hold the roll call, and have every later gloo group use the card that reaches the other ranks."""
    uuid = None if gpu is None else str(torch.cuda.get_device_properties(gpu).uuid)
    seats, earlier = roll_call.call_roll(store, rank, ranks, roll_call.own_seat(store, uuid), timeout)
    for other, seat in enumerate(seats):
        if seat.refusal:
            raise BadInput(f"On rank {other} ({seat.hostname}): {seat.refusal}")
    card = membership.card_of(roll_call.own_address(seats, rank))
    if not seats[rank].chosen:
        os.environ["GLOO_SOCKET_IFNAME"] = card
    return seats, earlier


def _refuse_shared_gpus(seats: Sequence[Seat]) -> None:
    first_users: dict[tuple[str, str | None], int] = {}
    for rank, seat in enumerate(seats):
        first = first_users.setdefault((seat.network, seat.gpu), rank)
        if first != rank:
            raise BadInput(
                f"Ranks {first} and {rank} have their models on the same GPU of {seat.hostname}, which NCCL "
                "refuses. Call torch.cuda.set_device with the local rank before the model moves to the GPU, "
                'or let them share it with init_process_group("gloo").'
            )


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _transports() -> dict[str, str]:
    """Return the default group's backend for each type of device that it serves."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


def _transport(device: torch.device) -> str:
    """Return the default group's backend for the device. gloo serves a device for which that has none."""
    return _transports().get(device.type, "gloo")


def _timeout(device: torch.device) -> timedelta:
    served = _transports()
    return timeout_of(_world(), device.type if device.type in served else next(iter(served)))
