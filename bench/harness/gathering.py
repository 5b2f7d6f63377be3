"""Whole tensors from an engine's shards, for checkpoints, replays and the saved model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.parallel.engine import Engine, Sharding
from bench.system.collectives import all_gather_object, gathered


@dataclass(frozen=True)
class Gatherer:
    """Yields tensors by name, so that only one is whole at a time. All ranks must iterate together."""

    engine: Engine
    sharding: Sharding
    shapes: Mapping[str, torch.Size]  # of the plain model's parameters

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, held in self.engine.local_parameters().items():
            if self.sharding.shards_parameters:
                held = self._whole(name, held, self.engine.spans.parameters)
            yield name, held

    def gradients(self) -> Iterator[tuple[str, Tensor | None]]:
        for name, held in self.engine.local_gradients().items():
            if self.sharding.scatters and held is not None:
                held = self._whole(name, held, self.engine.spans.gradients)
            yield name, held

    def optimizer_state(self) -> Iterator[tuple[str, str, Any]]:
        """Yield each parameter's name, with each key and value of its state."""
        states = self.engine.local_optimizer_state()
        if not self.sharding.stage:
            yield from ((name, key, value) for name, state in states.items() for key, value in state.items())
            return
        # A rank knows nothing of the state of a parameter that it does not update, so all describe theirs.
        own = {name: {key: _described(v) for key, v in state.items()} for name, state in states.items()}
        by_rank = all_gather_object(own)
        for name, state in states.items():
            first = next((rank for rank, described in enumerate(by_rank) if described[name]), 0)
            for key, (dtype, shape_or_value) in by_rank[first][name].items():
                if dtype is None:
                    yield name, key, shape_or_value
                    continue
                held = state.get(key, torch.empty(0, dtype=getattr(torch, dtype)))
                if self.sharding.scatters and shape_or_value:
                    yield name, key, self._whole(name, held, self.engine.spans.optimizer)
                else:  # a count, or a tensor that one rank has whole
                    span = range(held.numel() if dist.get_rank() == first else 0)
                    yield name, key, gathered(held, span, shape_or_value, self.sharding.ranks)

    def _whole(self, name: str, shard: Tensor, spans: Mapping[str, range]) -> Tensor:
        return gathered(shard, spans[name], self.shapes[name], self.sharding.ranks)


def _described(value: Any) -> tuple[str | None, Any]:
    """Return a tensor's type and shape, or None and any other value."""
    if torch.is_tensor(value):
        return str(value.dtype).removeprefix("torch."), list(value.shape)
    return None, value
