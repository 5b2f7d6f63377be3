"""A worker's connection to the BytePS job that its environment describes."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from bench.parallel.byteps.runtime import BUILD_VARIABLE
from bench.parallel.transport import InTurn, Pending, Transport


def library(module: str = "byteps.torch") -> Any:
    """Import a module of our build, whatever other BytePS is installed."""
    build = os.environ[BUILD_VARIABLE]
    if build not in sys.path:
        sys.path.insert(0, build)
    return importlib.import_module(module)


class BytePSTransport(Transport):
    """Joins the job, and sums by BytePS's push-pull as it comes.

    BytePS numbers names as it first meets them, so all ranks must first use them in one order.
    """

    def __init__(self) -> None:
        self.bps = library()
        Path(os.environ["BYTEPS_SOCKET_PATH"]).mkdir(exist_ok=True)
        self.bps.init(lazy=False)

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        handle = self.bps.byteps_push_pull(tensor, average=False, name=name)
        return InTurn([partial(self.bps.synchronize, handle)])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        self.bps.broadcast_parameters({name: tensor}, root_rank=0)

    def close(self) -> None:
        self.bps.shutdown()


@contextmanager
def session() -> Iterator[BytePSTransport]:
    """Join the job for the length of a block."""
    transport = BytePSTransport()
    yield transport
    transport.close()  # not after an error: it waits for every peer, and the launcher ends them all anyway
