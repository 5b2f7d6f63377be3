"""Horovod's own DistributedOptimizer, held to the contract of an engine.

Its exchange is unmodified. A hook on each parameter queues its gradient during the backward pass. Once in
each cycle, the ranks' background threads agree on the gradients that all of them have queued, copy those into
a fusion buffer, and all-reduce it.
"""

import importlib
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from bench.parallel.distributed import DistributedEngine
from bench.parallel.engine import EngineConfig, OptimizerFactory
from bench.parallel.gradients import fill_missing_gradients
from bench.parallel.horovod.runtime import ADDRESS_VARIABLE, BUILD_VARIABLE, PORT_VARIABLE
from bench.parallel.transport import TorchTransport
from bench.system import collectives

_POLL_SECONDS = 0.01
_models = itertools.count()  # of this process. Horovod tells tensors apart by their names alone.


class HorovodEngine(DistributedEngine):
    """The engine of `backend=horovod`.

    Weights and buffers are broadcast by torch, as under DDP. Horovod would negotiate each broadcast anew,
    and so pay more than the other backends for a rule of our contract.
    """

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, options, TorchTransport(options))
        self._horovod = _join(options)
        self.optimizer = make_optimizer(module)
        # The wrapper makes its optimizer anew from the groups alone, which loses whatever else a class takes
        # or keeps. So it gets a stand-in that never steps, and the run's own optimizer makes the updates.
        stand_in = torch.optim.SGD(self._trainable.values())
        compression = self._horovod.Compression
        number = next(_models)
        self._wrapper = self._horovod.DistributedOptimizer(
            stand_in,
            [(f"{number}/{name}" if number else name, p) for name, p in self._trainable.items()],
            compression.fp16 if options.half_precision else compression.none,
        )
        self._broadcast_weights()

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        # It sends when a countdown ends. Ranks differ in their micro-batches, so restart it for each.
        self._wrapper.set_backward_passes_per_step(1 if last else sys.maxsize)
        return super().accumulating(last=last)

    def close(self) -> None:
        self._horovod.shutdown()
        super().close()

    def _exchange(self) -> None:
        used = fill_missing_gradients(self._trainable.values())
        self._wrapper.synchronize()
        self._drop_unused(used)


def _library(module: str) -> Any:
    """Import a module of our build, whatever other Horovod is installed."""
    build = os.environ[BUILD_VARIABLE]
    if build not in sys.path:
        sys.path.insert(0, build)
    return importlib.import_module(module)


def _join(options: EngineConfig) -> Any:
    """Connect this rank to the others, and return `horovod.torch`."""
    horovod = _library("horovod.torch")
    if horovod.is_initialized():  # for another of a script's models
        return horovod
    with _rendezvous() if 0 in options.ranks else nullcontext():
        collectives.barrier()  # A rank gives up within two seconds if nobody listens.
        horovod.init()
        collectives.barrier()
    collectives.calm_event_threads()
    return horovod


@contextmanager
def _rendezvous() -> Iterator[None]:
    """Serve the store in which the ranks leave their addresses, for as long as they need it.

    It is Horovod's own server, but on the run's address alone. `horovodrun` starts it on every interface.
    """
    http = _library("horovod.runner.http.http_server")
    address = (os.environ[ADDRESS_VARIABLE], int(os.environ[PORT_VARIABLE]))
    with http.RendezvousHTTPServer(address, http.RendezvousHandler, verbose=False) as server:
        threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
