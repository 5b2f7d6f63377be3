"""Turns the config of a script's run into a spec. What only the script itself can show is refused later."""

import hashlib
from dataclasses import replace
from functools import cache
from pathlib import Path

from bench.config.schema import Config
from bench.errors import BadInput
from bench.launch.emulation import try_emulation
from bench.launch.layout import Cluster, lay_out, machines_of
from bench.launch.placement import Placement, place
from bench.launch.script.devices import Devices, choose_devices
from bench.launch.script.launch import try_sandbox
from bench.launch.spec import ScriptSpec
from bench.parallel.registry import backend_for
from bench.parallel.swap import refuse_unswappable
from bench.system.scratch import scratch_folder

_LARGEST_SCRIPT = 2**22  # bytes; a larger file among the words is data
_NOT_CONTAINED = (
    "On a cluster the ranks need the network, so the kernel could not keep the script from it. Only its "
    "Python code was kept from reaching other machines than the job's."
)


def prepare_script(config: Config, cluster: Cluster | None = None) -> ScriptSpec:
    """Return the spec of a run of `config.script`, or raise `BadInput`."""
    assert config.script
    refuse_unswappable(config)
    _refuse_unfit_keys(config)
    placement, devices = _placed(config, cluster)
    backend = backend_for(config, [gpu.uuid for gpu in placement.gpus])
    is_sandboxed = config.dry_run or _has_sandbox(config.network, config.in_place)
    if cluster and is_sandboxed and not config.network:
        placement = replace(placement, notes=[*placement.notes, _NOT_CONTAINED])
    layout = lay_out(config, backend, placement, config.steps or 0)
    if layout["links"] and not config.dry_run:
        try_emulation()
    code = {"script": _hash_of_code(config.script)}
    return ScriptSpec(**layout, code=code, devices=devices, is_sandboxed=is_sandboxed)


def _refuse_unfit_keys(config: Config) -> None:
    if config.network and config.launcher == "emulated":
        raise BadInput(
            "network=true does not go with launcher=emulated, whose hosts reach only each other. Run the "
            "script once by itself, so that it has downloaded what it needs."
        )
    if config.paced and (config.device in ("cuda", "simulated") or config.transport == "nccl"):
        raise BadInput("A paced script computes on the CPU, and waits as a GPU would. Use device=cpu.")
    if config.transport == "mpi":
        raise BadInput("transport=mpi cannot reach into a script's sandbox. Use transport=gloo or nccl.")


def _placed(config: Config, cluster: Cluster | None) -> tuple[Placement, Devices]:
    """Place the ranks as for any run. With `device=simulated`, the machine seems to have a GPU for each."""
    launcher, machines = machines_of(config, cluster)
    if config.device != "simulated":
        placement = place(config, launcher, machines)
        return placement, Devices(placement.gpus)
    if cluster:
        raise BadInput(f"device=simulated does not go with {launcher}. Use device=cpu.")
    devices = choose_devices(config.device, config.world_size)
    gpus = [gpu._replace(uuid=str(number)) for number, gpu in enumerate(devices.gpus)]
    machines = [replace(machine, gpus=gpus) for machine in machines]
    return place(replace(config, device="cuda"), launcher, machines), devices


@cache
def _has_sandbox(allows_network: bool, in_place: bool) -> bool:
    with scratch_folder(for_sockets=False) as scratch:
        return try_sandbox(scratch, allows_network, in_place) is not None


def _hash_of_code(words: list[str]) -> str | None:
    """Return a hash of the scripts that the words name, so that runs of an edited one are kept apart."""
    files = [Path(word) for word in words if word.endswith((".py", ".sh")) and len(word) < 255]
    contents = [f.read_bytes() for f in files if f.is_file() and f.stat().st_size < _LARGEST_SCRIPT]
    return hashlib.sha256(b"".join(contents)).hexdigest() if contents else None
