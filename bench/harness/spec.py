"""What a run is to compute."""

from dataclasses import dataclass

from bench.config.schema import Config
from bench.harness.recipe import Recipe
from bench.harness.workloads.plan import MicroBatch, Plan, Step
from bench.harness.workloads.workload import Workload
from bench.parallel.engine import EngineConfig, EngineFactory, Sharding
from bench.records import may_drift


@dataclass(frozen=True)
class TrainSpec:
    """The work of a run. The trainer carries it out, and the verifier holds the trainer to it.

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
        """The ranks that this process plays."""
        return self.engine_config.ranks

    @property
    def sharding(self) -> Sharding:
        return self.engine_config.sharding

    def shares_buffers(self, step: int) -> bool:
        """Return whether the backend must begin that step with rank 0's buffers on every rank."""
        backend = self.config.backend
        return step % backend.period == 0 if backend.kind == "local_sgd" else not may_drift(vars(backend))

    def passes(self, step: Step) -> list[MicroBatch]:
        """Return this process's micro-batches, with a filler if all ranks must make equally many passes."""
        return step.filled(self.ranks[0]) if self.sharding.scatters else step.micro_batches(self.ranks)
