"""A run that is ready to start."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from bench.config.changes import PaceChange
from bench.config.links import Link, LinkChange, host_names
from bench.errors import plural
from bench.harness.spec import TrainSpec
from bench.launch.placement import Placement
from bench.parallel.backend import Backend


@dataclass(frozen=True)
class RunSpec(TrainSpec):
    """What to compute, and where."""

    backend: Backend
    placement: Placement
    links: Sequence[Link]
    link_changes: Sequence[LinkChange]
    pace_changes: Sequence[PaceChange]
    code: Mapping[str, str | None]  # the hash of each factory's module
    inject: Callable[[TrainSpec], TrainSpec] = lambda spec: spec  # a fault
    why_barrier: str | None = None  # is kept between steps, under a backend that could cross it
    tests_network: bool = False  # in place of training

    @property
    def origin(self) -> str:
        is_spread = len({machine.id for machine in self.placement.machines}) > 1
        return "measured" if is_spread else self.config.launcher

    @property
    def worker_hosts(self) -> tuple[int, ...]:
        hosts = tuple(node for node, ranks in enumerate(self.config.ranks_per_node) for _ in range(ranks))
        return hosts[:1] if self.backend.single_process else hosts

    @property
    def server_hosts(self) -> tuple[int, ...]:
        return self.engine_config.server_hosts

    @property
    def hosts(self) -> list[str]:
        return host_names(self.config, self.server_hosts)

    @property
    def headline(self) -> str:
        config = self.config
        # A stand-in learns nothing from the data.
        what = (
            config.model.name if self.workload.timeline else f"{config.model.name} on {config.dataset.name}"
        )
        ranks = plural(config.world_size, f"{self.placement.device.upper()} rank")
        return f"{what} under {config.backend.name}, {ranks}"

    def from_step(self, step: int) -> Self:
        return replace(self, plan=replace(self.plan, first_step=step))

    def for_process(self, process: int) -> Self:
        """As prepared, it is for the first."""
        if self.backend.single_process:
            return self
        return replace(self, engine_config=replace(self.engine_config, ranks=range(process, process + 1)))
