"""All-reduce by hand, tuned. Read it beside allreduce.py.

Gradients are packed into a few flat buckets, so that small tensors share one message. A bucket leaves as
soon as the backward pass has filled it, so that the exchange overlaps the rest of that pass. The
parameters' gradients then are views into the buckets.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.engine import EngineConfig
from bench.parallel.manual import ManualReplica, Pending, TorchTransport, Transport
from bench.parallel.nodes import Node
from bench.parallel.replica import Replica
from bench.parallel.tensors import drop_unused_gradients, fill_missing_gradients


class Bucket:
    def __init__(self, name: str, parameters: Sequence[Tensor], options: EngineConfig) -> None:
        self.name = name
        self.parameters = parameters
        self.missing = len(parameters)
        self._options = options
        self._divisor = options.world_size if options.average else 1
        sizes, itemsize = [parameter.numel() for parameter in parameters], parameters[0].itemsize
        self._chunks = options.cuts.chunks_in(sum(sizes) * itemsize)
        self.chunk_bytes = [sum(sizes) * itemsize // self._chunks] * self._chunks
        # A tensor that fills a bucket alone travels from where the backward pass left it.
        self._is_lone = len(parameters) == 1 and parameters[0].is_contiguous()
        self._flat: Tensor = parameters[0].new_zeros(0 if self._is_lone else sum(sizes))
        pieces = () if self._is_lone else zip(self._flat.split(sizes), parameters, strict=True)
        self._views: list[Tensor] = [piece.view(parameter.shape) for piece, parameter in pieces]
        self._unsent: list[Tensor] = []
        self._sent: list[tuple[Tensor, Tensor, Pending]] = []

    def send_chunk(self, transport: Transport) -> None:
        if not self._sent:
            self._unsent = list(self._packed().tensor_split(self._chunks))
        chunk = self._unsent.pop(0)
        if self._is_lone:
            chunk.div_(self._divisor)
        message = chunk.half() if self._options.half_precision else chunk
        self._sent.append((chunk, message, transport.start_sum(message, f"{self.name}.{len(self._sent)}")))

    def receive(self) -> None:
        for chunk, message, pending in self._sent:
            pending.wait()
            if message is not chunk:
                chunk.copy_(message)
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.grad = view
        self._sent, self.missing = [], len(self.parameters)
        if self._is_lone:  # so that zero_grad() frees it
            self._views = []

    def _packed(self) -> Tensor:
        if self._is_lone:
            self._views = [cast(Tensor, self.parameters[0].grad)]
            return self._views[0].view(-1)
        for parameter, view in zip(self.parameters, self._views, strict=True):
            # Dividing while copying saves a pass over the bucket.
            parameter.grad = torch.div(cast(Tensor, parameter.grad), self._divisor, out=view)
        return self._flat


class BucketedReplica(ManualReplica):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        options: EngineConfig,
        transport: Transport,
        express: Transport,
    ) -> None:
        """What a forward pass needs at once takes `express`, where it queues behind no gradient."""
        super().__init__(model, optimizer, options, express)
        self._for_gradients = transport
        groups = options.cuts.into_buckets(self._parameters)
        self.buckets = [Bucket(f"bucket.{n}", group, options) for n, group in enumerate(groups)]
        # A bucket for each chunk. Ranks may fill their buckets in different orders, but must pair them up.
        self.order = [bucket for bucket in self.buckets for _ in bucket.chunk_bytes]
        self.on_full: Callable[[Bucket], None] = lambda bucket: None
        self._chunks_sent = 0
        self._in_last_pass = False
        self._users: dict[Bucket, Tensor] = {}  # of its parameters, if this rank did not use them all
        self._counting: Pending | None = None
        # The last bucket is full only when the pass ends, so it needs no hooks.
        for bucket in self.buckets[:-1]:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._arrived, bucket))

    def start_exchange(self) -> None:
        """In place of `finish_gradients`. Each bucket must be received before the next backward pass."""
        self._begin_step()
        self._send_the_rest()
        self._in_step = False

    def drop_unused(self, bucket: Bucket) -> None:
        if self._counting:
            self._counting.wait()
            self._counting = None
        if bucket in self._users:
            drop_unused_gradients(bucket.parameters, self._users[bucket])

    def _before_micro_batch(self, last: bool) -> None:
        self._in_last_pass = last

    def _arrived(self, bucket: Bucket, parameter: Tensor) -> None:
        if self._in_last_pass and parameter.grad is not None:
            bucket.missing -= 1
            if not bucket.missing:
                self.on_full(bucket)
            while not (ready := self.order[self._chunks_sent]).missing:
                ready.send_chunk(self._for_gradients)
                self._chunks_sent += 1

    def _send_the_rest(self) -> None:
        used = fill_missing_gradients([p for bucket in self.buckets for p in bucket.parameters])
        for bucket in self.order[self._chunks_sent :]:
            bucket.send_chunk(self._for_gradients)
        if self._options.find_unused:  # only now have all ranks started the same collectives
            sizes, users = [len(b.parameters) for b in self.buckets], used.to(self._parameters[0].device)
            parts = zip(self.buckets, used.split(sizes), users.split(sizes), strict=True)
            self._users = {bucket: counts for bucket, own, counts in parts if not own.all()}
            self._counting = self._transport.start_sum(users, "used")
        self._chunks_sent, self._in_last_pass = 0, False

    def _exchange(self) -> None:
        self._send_the_rest()
        for bucket in reversed(dict.fromkeys(reversed(self.order))):  # as their last chunks arrive
            bucket.receive()
        for bucket in self.buckets:
            self.drop_unused(bucket)


def sums_within_nodes(ranks_per_node: Sequence[int], transport: str) -> bool:
    """NCCL and MPI know where the ranks are, and NCCL would lose all of a node's network cards but one."""
    return transport == "gloo" and 1 < len(ranks_per_node) < sum(ranks_per_node)


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    if sums_within_nodes(options.ranks_per_node, options.transport):
        node = Node(options)
        outside = TorchTransport(options, node.first_ranks)
        transport = node.transport(outside if node.is_first else None)
    else:
        transport = TorchTransport(options)
    express = TorchTransport(options) if options.cross_barrier else transport
    yield BucketedReplica(model, optimizer, options, transport, express)
