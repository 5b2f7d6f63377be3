"""What starts a job's processes: this process alone, or this one as the lead of a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from bench.backends.base import Site
from bench.config.layout import Allocation
from bench.config.schema import Config
from bench.launch.emulated.network import Network, emulated_network
from bench.launch.spec import RunSpec, prepare, remembering_loader
from bench.launch.supervision import Elsewhere
from bench.launch.topology import Share, site_of


@dataclass(frozen=True)
class Venue:
    site: Site
    network: Network | None = None
    share: Share | None = None  # None is all
    elsewhere: Elsewhere = field(default_factory=Elsewhere)


class Launcher:
    allocation: Allocation | None = None

    def __init__(self) -> None:
        self._load = remembering_loader()

    def prepare(self, config: Config) -> RunSpec:
        return prepare(config, self._load)

    def build(self, spec: RunSpec) -> dict[str, Any]:
        """Make ready what the backend needs beyond torch. Returns what the record should say of it."""
        return spec.backend.runtime.prepare(spec.config) if spec.backend.runtime else {}

    @contextmanager
    def venue(self, spec: RunSpec) -> Iterator[Venue]:
        is_emulated = spec.links and not spec.config.dry_run
        with site_of(spec) as site, emulated_network(spec.links) if is_emulated else nullcontext() as network:
            yield Venue(site, network)

    def is_whole(self) -> bool:
        """Whether it can still start a run."""
        return True
