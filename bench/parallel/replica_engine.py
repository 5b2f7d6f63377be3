"""The engine of every backend that keeps the whole model on each rank: a `Replica` and a plain update."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from bench.parallel.engine import Engine, EngineConfig, EngineFactory, OptimizerFactory
from bench.parallel.exact import ExactReplica
from bench.parallel.replica import Attach, close_replica


class ReplicaEngine(Engine):
    """Leaves the passes and the exchange to the replica that `attach` makes."""

    def __init__(
        self, attach: Attach, model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig
    ) -> None:
        super().__init__(model)
        if options.exact_terms:
            attach = partial(ExactReplica, attach, options.exact_terms)
        self.given_optimizer = make_optimizer(model)  # which the replica's may wrap
        self.replica = attach(model, self.given_optimizer, options)
        self.optimizer = self.replica.optimizer

    @property
    def model(self) -> Callable[..., Any]:
        return self.replica.model

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return self.replica.accumulating(last=last)

    def finish_gradients(self) -> None:
        self.replica.finish_gradients()

    def close(self) -> None:
        close_replica(self.replica)


def replicated(attach: Attach) -> EngineFactory:
    """Return what makes the engine for that kind of replica."""
    return partial(ReplicaEngine, attach)
