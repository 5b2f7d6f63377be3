"""What starts a run's processes: this process alone, or this one as the lead of a cluster."""

from contextlib import AbstractContextManager
from typing import Any

from bench.config.layout import Allocation
from bench.config.schema import Config
from bench.launch.deployment import Deployment, deploy_locally
from bench.launch.prepare import caching_loader, prepare
from bench.launch.spec import RunSpec


class Launcher:
    allocation: Allocation | None = None

    def __init__(self) -> None:
        self._load = caching_loader()

    def prepare(self, config: Config) -> RunSpec:
        return prepare(config, self._load)

    def build(self, spec: RunSpec) -> dict[str, Any]:
        """Make ready what the backend needs beyond torch. Returns what the record should say of it."""
        return spec.backend.runtime.prepare(spec.config) if spec.backend.runtime else {}

    def deploy(self, spec: RunSpec) -> AbstractContextManager[Deployment]:
        return deploy_locally(spec)

    def is_healthy(self) -> bool:
        """Whether it can still start a run."""
        return True
