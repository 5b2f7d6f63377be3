"""How a study brings its own parts into a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.backends.backend import Backend
from bench.config.schema import Config
from bench.training.recipe import Recipe
from bench.training.trainer import CallbackFactory
from bench.workloads.plan import Plan

# From the number of training samples.
PlanFactory = Callable[[int], Plan]


@dataclass(frozen=True)
class Plugin:
    """Every method may raise `BadInput`, and is called before any worker starts."""

    config: Config

    def is_enabled(self) -> bool:
        raise NotImplementedError

    def validate(self) -> None:
        """Refuse the keys that it does not go with."""

    def wrap_backend(self, backend: Backend) -> Backend:
        return backend

    def wrap_plan(self, make_plan: PlanFactory) -> PlanFactory:
        return make_plan

    def callbacks(self, recipe: Recipe) -> Sequence[CallbackFactory]:
        return ()
