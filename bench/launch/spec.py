"""A run that is ready to start. `prepare` makes it, and every worker inherits it.

A `Spec` says where a run's processes are and how they exchange. What they train is either our own loop, in a
`RunSpec`, or the user's script, in a `ScriptSpec`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from bench.config.changes import PaceChange
from bench.config.links import Link, LinkChange, host_names
from bench.config.schema import BackendConfig, Config
from bench.errors import plural
from bench.harness.spec import TrainSpec
from bench.launch.placement import Placement
from bench.launch.script.devices import Devices
from bench.parallel.engine import EngineConfig
from bench.parallel.registry import Backend
from bench.records.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """On which hosts, devices and links a run trains, and under which backend."""

    config: Config
    engine_config: EngineConfig  # the first worker's
    backend: Backend
    placement: Placement
    links: Sequence[Link]
    link_changes: Sequence[LinkChange] = ()
    pace_changes: Sequence[PaceChange]
    code: Mapping[str, str | None]  # the hash of each factory's module, or of the script
    time_scale: float = 1.0  # by which the links and the pace are slowed
    why_barrier: str | None = None  # why it stays between steps, under a backend that could cross it
    tests_network: bool = False  # in place of training

    @property
    @abstractmethod
    def trains(self) -> str:
        """What is trained, in a few words."""

    @property
    @abstractmethod
    def steps(self) -> range:
        """The steps that are still to be made, at most."""

    @property
    @abstractmethod
    def timeline(self) -> Timeline | None:
        """The times that the passes wait out, if they do."""

    @property
    @abstractmethod
    def is_mock(self) -> bool:
        """Whether a stand-in for the model only waits, and so has no loss."""

    @property
    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What the record's environment says of the data and the loss."""

    @abstractmethod
    def from_step(self, step: int) -> Self:
        """Return the spec of a run that is resumed from a checkpoint."""

    @property
    def origin(self) -> str:
        """Where the speed comes from: `measured` on several machines, or else `local` or `emulated`."""
        is_spread = len({machine.id for machine in self.placement.machines}) > 1
        return "measured" if is_spread else self.config.launcher

    @property
    def is_on_a_cluster(self) -> bool:
        """Whether another launcher, such as torchrun, has started a process for each rank."""
        return self.placement.launcher not in ("local", "emulated")

    @property
    def worker_hosts(self) -> tuple[int, ...]:
        """The host of each worker process. One that plays all ranks is on the first."""
        hosts = tuple(node for node, ranks in enumerate(self.config.ranks_per_node) for _ in range(ranks))
        return hosts[:1] if self.backend.single_process else hosts

    @property
    def server_hosts(self) -> tuple[int, ...]:
        return self.engine_config.server_hosts

    @property
    def hosts(self) -> list[str]:
        """The names of the nodes, and then of the hosts that only serve."""
        return host_names(self.config, self.server_hosts)

    @property
    def headline(self) -> str:
        config = self.config
        ranks = plural(config.world_size, f"{self.placement.device.upper()} rank")
        is_untouched = config.script and config.backend == BackendConfig(
            "ddp", colocate=config.backend.colocate
        )
        return f"{self.trains} {'as it is' if is_untouched else f'under {config.backend.name}'}, {ranks}"


@dataclass(frozen=True, kw_only=True)
class RunSpec(Spec, TrainSpec):
    """A run of our own loop."""

    inject: Callable[[TrainSpec], TrainSpec] = lambda spec: spec  # applies the fault, in the worker

    @property
    def trains(self) -> str:
        data = "" if self.is_mock else f" on {self.config.dataset.name}"
        return self.config.model.name + data

    @property
    def steps(self) -> range:
        return range(self.plan.first_step, self.plan.total_steps)

    @property
    def timeline(self) -> Timeline | None:
        return self.workload.timeline

    @property
    def is_mock(self) -> bool:
        return self.timeline is not None

    @property
    def facts(self) -> dict[str, Any]:
        data = self.workload.data
        sizes = {"train": len(data.train), "test": len(data.test), "classes": data.classes}
        weighting = "targets" if self.workload.objective.targets else "samples"
        return {"data": {"sha256": data.sha256, **sizes}, "weighting": weighting}

    def from_step(self, step: int) -> Self:
        return replace(self, plan=replace(self.plan, first_step=step))

    def for_process(self, process: int) -> Self:
        """Return the spec that one worker trains by. As prepared, it is the first one's."""
        if self.backend.single_process:
            return self
        return replace(self, engine_config=replace(self.engine_config, ranks=range(process, process + 1)))


@dataclass(frozen=True, kw_only=True)
class ScriptSpec(Spec):
    """A run of the script in `config.script`."""

    devices: Devices  # of all ranks
    is_sandboxed: bool
    pace: Timeline | None = None
    cpu_seconds: float = 0  # that one core here needs for the passes which `pace` stands for
    records_pace: bool = False  # it is only the short launch in which that is found

    @property
    def trains(self) -> str:
        words = self.config.script or ()
        return next((word for word in words if word.endswith((".py", ".sh"))), "the script")

    @property
    def steps(self) -> range:
        return range(self.config.steps or 0)

    @property
    def timeline(self) -> Timeline | None:
        return self.pace

    @property
    def is_mock(self) -> bool:
        return False

    @property
    def facts(self) -> dict[str, Any]:
        return {"data": {"sha256": None, "train": None, "test": 0, "classes": None}, "weighting": "samples"}

    @property
    def is_contained(self) -> bool:
        """Whether the kernel keeps the script from every other machine."""
        return self.is_sandboxed and not (self.config.network or self.is_on_a_cluster)

    def from_step(self, step: int) -> Self:
        return self  # a script has no checkpoints of ours
