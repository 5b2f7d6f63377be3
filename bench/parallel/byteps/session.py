"""A worker's connection to the BytePS job that its environment describes."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from bench.parallel.byteps.runtime import BUILD_VARIABLE
from bench.parallel.manual import Pending


def library(module: str = "byteps.torch") -> Any:
    """A module of our build, whatever other BytePS is installed."""
    if (build := os.environ[BUILD_VARIABLE]) not in sys.path:
        sys.path.insert(0, build)
    return importlib.import_module(module)


@dataclass(frozen=True)
class _Handle:
    bps: Any
    number: int

    def wait(self) -> None:
        self.bps.synchronize(self.number)


@dataclass(frozen=True)
class BytePSTransport:
    """BytePS numbers names as it first meets them, so all ranks must first use them in one order."""

    bps: Any

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        return _Handle(self.bps, self.bps.byteps_push_pull(tensor, average=False, name=name))

    def broadcast(self, tensor: Tensor, name: str) -> None:
        self.bps.broadcast_parameters({name: tensor}, root_rank=0)


@contextmanager
def session() -> Iterator[BytePSTransport]:
    bps = library()
    Path(os.environ["BYTEPS_SOCKET_PATH"]).mkdir(exist_ok=True)
    bps.init(lazy=False)
    yield BytePSTransport(bps)
    # Not after an error: shutdown waits for every peer, and the launcher ends them all anyway.
    bps.shutdown()
