"""What a run is to compute."""

from dataclasses import dataclass

from bench.backends.engine import EngineConfig, EngineFactory
from bench.config.schema import Config
from bench.training.recipe import Recipe
from bench.workloads.plan import Plan
from bench.workloads.workload import Workload


@dataclass(frozen=True)
class TrainSpec:
    """The trainer carries it out, and the verifier holds the trainer to it.

    A fault gives the trainer a changed copy, of which the verifier knows nothing.
    """

    config: Config
    workload: Workload
    plan: Plan
    recipe: Recipe
    engine: EngineFactory
    engine_config: EngineConfig

    @property
    def ranks(self) -> range:
        """Those that this process plays."""
        return self.engine_config.ranks
