"""Chooses what a launched script gets where it asks for GPUs, and tells its processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench import simulator
from bench.errors import BadInput, plural
from bench.simulator.building import prepare
from bench.system.gpus import Gpu, visible_gpus


@dataclass(frozen=True)
class Devices:
    """The GPUs of a launch, real or simulated: one for each rank, one for all, or none."""

    gpus: Sequence[Gpu] = ()
    notes: Sequence[str] = ()  # why `auto` took less than it might have
    simulation: Mapping[str, str] = field(default_factory=dict)  # the variables that start the simulator

    @property
    def kind(self) -> str:
        """Where the script really computes: `cuda`, `simulated` or `cpu`."""
        if not self.gpus:
            return "cpu"
        return "simulated" if self.gpus[0].name == simulator.GPU_NAME else "cuda"

    def count(self, ranks: int, wanted: int) -> int:
        """Return how many GPUs so many ranks get together, if their script is to see `wanted`."""
        return wanted if self.simulation else len(self.gpus[:ranks])

    def variables(self, count: int, folder: Path) -> dict[str, str]:
        """Return the variables that give processes the first `count` GPUs. They can all write in `folder`."""
        if self.simulation:
            return {**self.simulation, **simulator.showing(count)}
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{gpu.uuid}" for gpu in self.gpus[:count])}
        return visible if self.gpus else visible | {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"}


def choose_devices(device: str, ranks: int) -> Devices:
    """Return the devices for the key `device`, or raise `BadInput` if the machine cannot give them."""
    if device == "cpu":
        return Devices()
    if device == "simulated":
        try:
            return _simulated(ranks, [])
        except BadInput as error:
            raise BadInput(f"device=simulated cannot be used. {error} Or use device=cpu.") from error
    visible = visible_gpus()
    # The twin shares the first, so none will do that takes only one process.
    usable = [gpu for gpu in visible if not (gpu.obstacle or gpu.is_exclusive)]
    if len(usable) >= ranks:
        return Devices(usable[:ranks])
    if usable and device == "cuda":
        return Devices(usable[:1])
    if usable:
        obstacle = f"ranks={ranks} needs a GPU for each, and torch can use {plural(len(usable), 'GPU')} here"
    elif visible:
        obstacle = visible[0].obstacle or f"{visible[0].name} takes only one process"
    else:
        obstacle = "torch finds no GPU"
    if device == "cuda":
        raise BadInput(f"device=cuda cannot be used: {obstacle}. Use device=simulated or device=cpu.")
    try:
        return _simulated(ranks, [f"device=auto took simulated GPUs: {obstacle}."] if visible else [])
    except BadInput as error:
        return Devices(notes=[f"device=auto took the CPU: {obstacle}. {error}"])


def _simulated(ranks: int, notes: list[str]) -> Devices:
    if ranks > simulator.MOST_GPUS:
        raise BadInput(f"At most {simulator.MOST_GPUS} GPUs can be simulated. Use fewer ranks.")
    return Devices([Gpu(uuid="", name=simulator.GPU_NAME)] * ranks, notes, prepare())
