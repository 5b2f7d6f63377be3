"""Chooses what a launched script gets where it asks for GPUs, and tells its processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BadInput, plural
from bench.system.gpus import Gpu, visible_gpus


@dataclass(frozen=True)
class Devices:
    """The GPUs of a launch: one for each rank, one for all, or none."""

    gpus: Sequence[Gpu] = ()
    notes: Sequence[str] = ()  # why any that is there goes unused

    @property
    def kind(self) -> str:
        """The value of the key `device` that asks for these."""
        return "cuda" if self.gpus else "cpu"

    def count(self, ranks: int, wanted: int) -> int:
        """Return how many GPUs so many ranks get together, if their script is to see `wanted`."""
        return len(self.gpus[:ranks])

    def variables(self, count: int, folder: Path) -> dict[str, str]:
        """Return the variables that give processes the first `count` GPUs. They can all write in `folder`."""
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{gpu.uuid}" for gpu in self.gpus[:count])}
        return visible if self.gpus else visible | {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"}


def choose_devices(device: str, ranks: int) -> Devices:
    """Return the devices for the key `device`, or raise `BadInput` if the machine cannot give them."""
    visible = [] if device == "cpu" else visible_gpus()
    # The twin shares the first, so none will do that takes only one process.
    usable = [gpu for gpu in visible if not (gpu.obstacle or gpu.is_exclusive)]
    if len(usable) >= ranks:
        return Devices(usable[:ranks])
    if usable and device == "cuda":
        return Devices(usable[:1])
    if usable:
        obstacle = (
            f"ranks={ranks} needs a GPU for each, and torch can use {plural(len(usable), 'GPU')} "
            "here. With device=cuda the ranks share one, over gloo"
        )
    elif visible:
        obstacle = visible[0].obstacle or f"{visible[0].name} takes only one process"
    else:
        obstacle = "torch finds no GPU"
    if device == "cuda":
        raise BadInput(f"device=cuda cannot be used: {obstacle}. Use device=cpu.")
    return Devices(notes=[f"device=auto took the CPU: {obstacle}."] if visible else [])
