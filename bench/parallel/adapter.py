"""The Engine for any `Replica`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.base import BaseEngine
from bench.parallel.engine import Engine, EngineConfig, EngineFactory, OptimizerFactory
from bench.parallel.exact import exactly
from bench.parallel.replica import Attach, ErrorFeedback, Replica


class ReplicaEngine(BaseEngine):
    given_optimizer: Optimizer  # which the replica's may wrap

    def drive(self, replica: Replica, options: EngineConfig) -> None:
        self._replica, self.optimizer = replica, replica.optimizer

    @property
    def model(self) -> Callable[..., Any]:
        return self._replica.model

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return self._replica.accumulating(last=last)

    def finish_gradients(self) -> None:
        self._replica.finish_gradients()

    def attached(self) -> tuple[Any, Optimizer]:
        return self._replica, self.given_optimizer

    def residuals(self) -> Sequence[Tensor | None]:
        return self._replica.residuals() if isinstance(self._replica, ErrorFeedback) else ()

    def exchange_state(self) -> Mapping[str, Tensor]:
        return self._replica.exchange_state() if isinstance(self._replica, ErrorFeedback) else {}


def replicated(attach: Attach, kind: type[ReplicaEngine] = ReplicaEngine) -> EngineFactory:
    @contextmanager
    def make(model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> Iterator[Engine]:
        engine = kind(model)
        chosen = exactly(attach, options.exact_terms) if options.exact_terms else attach
        engine.given_optimizer = make_optimizer(model)
        with chosen(model, engine.given_optimizer, options) as replica:
            engine.drive(replica, options)
            yield engine

    return make
