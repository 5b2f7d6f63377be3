"""All-reduce by hand, tuned. Read it beside allreduce.py, whose two wastes it removes.

Gradients are packed into a few flat buckets, so that small tensors share one message. The parameters'
gradients then are views into the buckets, and nothing is copied back.

A backward pass produces the last layer's gradient first. A hook on each parameter counts its bucket down,
and a full bucket leaves at once, so that it travels while the earlier layers still compute. Collectives
pair up by the order in which they start, so all ranks send in one agreed order, however their buckets fill.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from bench.parallel.distributed import DistributedEngine
from bench.parallel.engine import EngineConfig, OptimizerFactory
from bench.parallel.gradients import drop_unused_gradients, fill_missing_gradients
from bench.parallel.transport import Node, Pending, TorchTransport, Transport

# Returns the transport for the gradients, and an express one for what a forward pass needs at once, such as
# the buffers. That queues behind no gradient.
Connect = Callable[[nn.Module, EngineConfig], tuple[Transport, Transport]]


class Bucket:
    """The gradients of some neighbouring parameters, in one flat tensor that travels in chunks."""

    def __init__(self, name: str, parameters: Sequence[Tensor], options: EngineConfig) -> None:
        self.name = name
        self.parameters = parameters
        self.missing = len(parameters)  # the gradients that the backward pass has yet to give
        self._half_precision = options.half_precision
        self._divisor = options.world_size if options.average else 1
        size = sum(parameter.nbytes for parameter in parameters)
        chunks = options.cuts.chunks_in(size)
        self.chunk_bytes = [size // chunks] * chunks
        # A tensor that fills a bucket alone travels from where the backward pass left it.
        self._is_lone = len(parameters) == 1 and parameters[0].is_contiguous()
        self._views: list[Tensor] = []
        if not self._is_lone:
            self._flat = parameters[0].new_zeros(size // parameters[0].itemsize)
            pieces = self._flat.split([parameter.numel() for parameter in parameters])
            self._views = [piece.view(p.shape) for piece, p in zip(pieces, parameters, strict=True)]
        self._unsent: list[Tensor] = []
        self._sent: list[tuple[Tensor, Tensor, Pending]] = []

    def send_chunk(self, transport: Transport) -> None:
        """Start summing the next chunk. Sending the first packs the bucket."""
        if not self._sent:
            self._unsent = list(self._packed().tensor_split(len(self.chunk_bytes)))
        chunk = self._unsent.pop(0)
        if self._is_lone:
            chunk.div_(self._divisor)
        message = chunk.half() if self._half_precision else chunk
        self._sent.append((chunk, message, transport.start_sum(message, f"{self.name}.{len(self._sent)}")))

    def receive(self) -> None:
        """Wait for all chunks, and make the result the parameters' gradients."""
        for chunk, message, pending in self._sent:
            pending.wait()
            if message is not chunk:
                chunk.copy_(message)
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.grad = view
        self._sent = []
        self.missing = len(self.parameters)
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


class BucketedEngine(DistributedEngine):
    """The engine of `backend=bucketed` and `backend=byteps`, which differ in how they `connect`."""

    def __init__(
        self, connect: Connect, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig
    ) -> None:
        self._for_gradients, express = connect(module, options)
        super().__init__(module, options, express)
        self.optimizer = make_optimizer(module)
        self._broadcast_weights()
        groups = options.cuts.into_buckets(list(self._trainable.values()))
        self.buckets = [Bucket(f"bucket.{n}", group, options) for n, group in enumerate(groups)]
        # The agreed order of sending, which names a bucket once for each of its chunks.
        self.order = [bucket for bucket in self.buckets for _ in bucket.chunk_bytes]
        self._chunks_sent = 0
        # How many ranks used each parameter, for the buckets that this rank did not wholly use.
        self._users: dict[Bucket, Tensor] = {}
        self._counting_users: Pending | None = None
        # The last bucket is full only when the pass ends, so it needs no hooks.
        for bucket in self.buckets[:-1]:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))

    def _drop_unused_in(self, bucket: Bucket) -> None:
        """Drop the gradients of a received bucket's parameters that no rank used."""
        if self._counting_users:
            self._counting_users.wait()
            self._counting_users = None
        if bucket in self._users:
            drop_unused_gradients(bucket.parameters, self._users[bucket])

    def _on_gradient(self, bucket: Bucket, parameter: Tensor) -> None:
        if self._in_last_pass and parameter.grad is not None:
            bucket.missing -= 1
            if not bucket.missing:
                self._on_full(bucket)
            while not self.order[self._chunks_sent].missing:
                self.order[self._chunks_sent].send_chunk(self._for_gradients)
                self._chunks_sent += 1

    def _on_full(self, bucket: Bucket) -> None:
        """A subclass may note when the backward pass filled the bucket."""

    def _send_the_rest(self) -> None:
        """Start what is left of the exchange. All must be received before the next backward pass."""
        used = fill_missing_gradients([p for bucket in self.buckets for p in bucket.parameters])
        for bucket in self.order[self._chunks_sent :]:
            bucket.send_chunk(self._for_gradients)
        self._chunks_sent = 0
        if self._options.find_unused:  # only now have all ranks started the same collectives
            sizes = [len(bucket.parameters) for bucket in self.buckets]
            users = used.to(self.buckets[0].parameters[0].device)
            parts = zip(self.buckets, used.split(sizes), users.split(sizes), strict=True)
            self._users = {bucket: counts for bucket, own, counts in parts if not own.all()}
            self._counting_users = self._transport.start_sum(users, "used")

    def _exchange(self) -> None:
        self._send_the_rest()
        for bucket in reversed(dict.fromkeys(reversed(self.order))):  # as their last chunks arrive
            bucket.receive()
        for bucket in self.buckets:
            self._drop_unused_in(bucket)


def sums_within_nodes(ranks_per_node: Sequence[int], transport: str) -> bool:
    """Return whether a node's ranks first sum among themselves, so that only one of them joins the ring.

    NCCL and MPI know where the ranks are, and NCCL would lose all of a node's network cards but one.
    """
    return transport == "gloo" and 1 < len(ranks_per_node) < sum(ranks_per_node)


def connect(module: nn.Module, options: EngineConfig) -> tuple[Transport, Transport]:
    """Return the two transports that sum by torch's all-reduce."""
    if sums_within_nodes(options.ranks_per_node, options.transport):
        node = Node(options)
        outside = TorchTransport(options, node.first_ranks)
        transport = node.transport(outside if node.is_first else None)
    else:
        transport = TorchTransport(options)
    return transport, TorchTransport(options) if options.cross_barrier else transport
