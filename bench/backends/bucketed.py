"""All-reduce by hand, tuned. Read it beside allreduce.py.

Gradients are packed into a few flat buckets, so that small tensors share one message. A bucket leaves as
soon as the backward pass has filled it, so that the exchange overlaps the rest of that pass. The
parameters' gradients then are views into the buckets.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.backends.engine import EngineConfig
from bench.backends.manual import ManualReplica, Pending, TorchTransport, Transport
from bench.backends.replica import Replica
from bench.backends.tensors import fill_missing_gradients

DEFAULT_BUCKET_MB = 4


class _Bucket:
    def __init__(self, name: str, parameters: Sequence[Tensor], options: EngineConfig) -> None:
        self.name = name
        self.parameters = parameters
        self.missing = len(parameters)
        self._options = options
        sizes = [parameter.numel() for parameter in parameters]
        # A tensor that fills a bucket alone travels from where the backward pass left it.
        self._is_lone = len(parameters) == 1 and parameters[0].is_contiguous()
        self._flat = parameters[0].new_zeros(0 if self._is_lone else sum(sizes))
        pieces = () if self._is_lone else zip(self._flat.split(sizes), parameters, strict=True)
        self._views = [piece.view(parameter.shape) for piece, parameter in pieces]
        self._message = self._flat

    def send(self, transport: Transport) -> Pending:
        if self._is_lone:
            self._views = [cast(Tensor, self.parameters[0].grad)]
            self._flat = self._views[0].view(-1)
        for parameter, view in zip(self.parameters, self._views, strict=True):
            assert parameter.grad is not None
            # Dividing while copying saves a pass over the bucket.
            torch.div(parameter.grad, self._options.world_size if self._options.average else 1, out=view)
            parameter.grad = view
        self._message = self._flat.half() if self._options.half_precision else self._flat
        return transport.start_sum(self._message, self.name)

    def receive(self, pending: Pending) -> None:
        pending.wait()
        if self._message is not self._flat:
            self._flat.copy_(self._message)
        if self._is_lone:  # so that zero_grad() frees it
            self._views, self._flat = [], self._flat.new_empty(0)
        self._message = self._flat


class BucketedReplica(ManualReplica):
    def __init__(
        self, model: nn.Module, optimizer: Optimizer, options: EngineConfig, transport: Transport
    ) -> None:
        super().__init__(model, optimizer, options, transport)
        # The backward pass reaches a model's last parameters first.
        groups = _grouped(self._parameters[::-1], (options.bucket_mb or DEFAULT_BUCKET_MB) * 2**20)
        self._buckets = [_Bucket(f"bucket.{n}", group, options) for n, group in enumerate(groups)]
        self._sent: list[Pending] = []
        self._in_last_pass = False
        # The last bucket is full only when the pass ends, so it needs no hooks.
        for bucket in self._buckets[:-1]:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._arrived, bucket))

    def _before_micro_batch(self, last: bool) -> None:
        self._in_last_pass = last

    def _arrived(self, bucket: _Bucket, parameter: Tensor) -> None:
        if self._in_last_pass and parameter.grad is not None:
            bucket.missing -= 1
            # Always in order: ranks may fill their buckets in different orders, but must pair them up.
            while not (ready := self._buckets[len(self._sent)]).missing:
                self._sent.append(ready.send(self._transport))

    def _exchange(self) -> None:
        used = fill_missing_gradients(self._parameters)
        self._sent += [bucket.send(self._transport) for bucket in self._buckets[len(self._sent) :]]
        for bucket, pending in zip(self._buckets, self._sent, strict=True):
            bucket.receive(pending)
            bucket.missing = len(bucket.parameters)
        self._sent, self._in_last_pass = [], False
        self._drop_unused(used)


def _grouped(parameters: Sequence[Tensor], most_bytes: float) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    size = 0
    for parameter in parameters:
        if not groups or size + parameter.nbytes > most_bytes or parameter.dtype != groups[-1][0].dtype:
            groups.append([])
            size = 0
        groups[-1].append(parameter)
        size += parameter.nbytes
    return groups


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    yield BucketedReplica(model, optimizer, options, TorchTransport(options))
