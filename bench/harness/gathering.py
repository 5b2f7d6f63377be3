"""Whole tensors from an engine's shards. All of it is collective, and one tensor is whole at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.parallel.engine import Engine, Sharding
from bench.system.collectives import all_gather_object
from bench.system.tensors.shards import gathered


@dataclass(frozen=True)
class Gatherer:
    engine: Engine
    sharding: Sharding
    shapes: Mapping[str, torch.Size]  # of the plain model's parameters

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, held in self.engine.local_parameters().items():
            if self.sharding.shards_parameters:
                held = gathered(
                    held, self.engine.spans.parameters[name], self.shapes[name], self.sharding.ranks
                )
            yield name, held

    def gradients(self) -> Iterator[tuple[str, Tensor | None]]:
        for name, held in self.engine.local_gradients().items():
            if self.sharding.scatters and held is not None:
                held = gathered(
                    held, self.engine.spans.gradients[name], self.shapes[name], self.sharding.ranks
                )
            yield name, held

    def optimizer_state(self) -> Iterator[tuple[str, str, Any]]:
        """Each parameter's name, with each key and value of its state."""
        states = self.engine.local_optimizer_state()
        if not self.sharding.stage:
            yield from ((name, key, value) for name, state in states.items() for key, value in state.items())
            return
        own = {
            name: {key: _described(value) for key, value in state.items()} for name, state in states.items()
        }
        by_rank = all_gather_object(own)
        for name, state in states.items():
            first = next((rank for rank, described in enumerate(by_rank) if described[name]), 0)
            for key, (dtype, shape_or_value) in by_rank[first][name].items():
                if dtype is None:
                    yield name, key, shape_or_value
                    continue
                held, shape = state.get(key, torch.empty(0, dtype=getattr(torch, dtype))), shape_or_value
                if self.sharding.scatters and shape:
                    span, shape = self.engine.spans.optimizer[name], self.shapes[name]
                else:
                    span = range(held.numel() if dist.get_rank() == first else 0)
                yield name, key, gathered(held, span, shape, self.sharding.ranks)


def _described(value: Any) -> tuple[str | None, Any]:
    return (
        (str(value.dtype).removeprefix("torch."), list(value.shape))
        if torch.is_tensor(value)
        else (None, value)
    )
