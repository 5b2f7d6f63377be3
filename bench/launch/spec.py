"""A run that is ready to start. `prepare` makes it, and every worker inherits it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from bench.config.changes import PaceChange
from bench.config.links import Link, LinkChange, host_names
from bench.errors import plural
from bench.harness.spec import TrainSpec
from bench.launch.placement import Placement
from bench.parallel.registry import Backend


@dataclass(frozen=True)
class RunSpec(TrainSpec):
    """What the trainer is to compute, and on which hosts, devices and links."""

    backend: Backend
    placement: Placement
    links: Sequence[Link]
    link_changes: Sequence[LinkChange]
    pace_changes: Sequence[PaceChange]
    code: Mapping[str, str | None]  # the hash of each factory's module
    inject: Callable[[TrainSpec], TrainSpec] = lambda spec: spec  # applies the fault, in the worker
    why_barrier: str | None = None  # why it stays between steps, under a backend that could cross it
    tests_network: bool = False  # in place of training

    @property
    def origin(self) -> str:
        """Where the speed comes from: `measured` on several machines, or else `local` or `emulated`."""
        is_spread = len({machine.id for machine in self.placement.machines}) > 1
        return "measured" if is_spread else self.config.launcher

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
        data = "" if self.workload.timeline else f" on {config.dataset.name}"  # a stand-in learns nothing
        ranks = plural(config.world_size, f"{self.placement.device.upper()} rank")
        return f"{config.model.name}{data} under {config.backend.name}, {ranks}"

    def from_step(self, step: int) -> Self:
        return replace(self, plan=replace(self.plan, first_step=step))

    def for_process(self, process: int) -> Self:
        """Return the spec that one worker trains by. As prepared, it is the first one's."""
        if self.backend.single_process:
            return self
        return replace(self, engine_config=replace(self.engine_config, ranks=range(process, process + 1)))
