"""All-reduce by hand, tuned. Read it beside allreduce.py, whose two wastes it removes.

Gradients are packed into a few flat buckets, so that small tensors share one message. The parameters'
gradients then are views into the buckets, and nothing is copied back.

A backward pass produces the last layer's gradient first. Each gradient counts its bucket down, and a full
bucket leaves at once, so that it travels while the earlier layers still compute. Sums pair up by the order in
which they start, so all ranks send in one agreed order, however their buckets fill.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto

import torch
from torch import Tensor

from bench.errors import RunFailure
from bench.parallel.engine import EngineConfig
from bench.parallel.transport import Pending, Reducing, SlicedTransport, Transport
from bench.probe.private.references import is_gradient_held, tensors_on_memory

# To read a GPU's number makes the host wait for it. Ranks that differ in their updates go on doing so.
_ON_A_GPU_EVERY = 32
_UPDATES_TOLD_APART = 2**16


class Leg(Enum):
    """How much of a chunk's sum is started at once."""

    WHOLE = auto()
    REDUCE = auto()  # the first half, which leaves each rank the mean of its slice
    SHARE = auto()  # the second, which brings it the others'


class Bucket:
    """The gradients of some neighbouring parameters, in one flat tensor that travels in chunks.

    The tensor is new in each step, so a gradient that the loop has kept from an earlier one stays as it was.
    While it travels, the parameters have no gradients.
    """

    flat: Tensor  # while it travels

    def __init__(self, name: str, parameters: Sequence[Tensor], options: EngineConfig) -> None:
        self.name = name
        self.parameters = parameters
        self.missing = len(parameters)  # the gradients that the backward pass has yet to give
        self.is_sent = False  # in part or in whole, and not yet received
        self.unused: set[Tensor] = set()  # the parameters for which this rank has sent zeros
        self.held: dict[Tensor, Tensor] = {}  # gradients that the loop keeps, and that must get the mean
        self._half_precision = options.half_precision
        self._divisor = options.world_size if options.average else 1
        self._kind = parameters[0].dtype, parameters[0].device
        sizes = [parameter.numel() for parameter in parameters]
        self.spans = dict(zip(parameters, _one_after_another(sizes), strict=True))
        count = options.cuts.chunks_in(sum(sizes) * parameters[0].itemsize)
        length, longer = divmod(sum(sizes), count)
        self.chunks = _one_after_another(length + (number < longer) for number in range(count))
        self.chunk_bytes = [len(chunk) * parameters[0].itemsize for chunk in self.chunks]
        self._views: list[Tensor] = []
        self._reducing: list[Reducing] = []
        self._sent: list[Pending] = []
        self._halves: list[Tensor] = []

    def note_held(self) -> None:
        """Find the gradients that the loop can reach without their parameters, before a pass adds to them."""
        present = [parameter for parameter in self.parameters if parameter.grad is not None]
        neighbours = Counter(_memory_of(parameter.grad) for parameter in present)
        self.held = {}
        for parameter in present:
            is_held = is_gradient_held(parameter)
            gradient = parameter.grad
            assert gradient is not None
            if is_held or tensors_on_memory(gradient) > neighbours[_memory_of(gradient)]:
                self.held[parameter] = gradient

    def send(self, transport: Transport, leg: Leg) -> None:
        """Start that leg of the next chunk's sum. Starting the first packs the bucket."""
        if not self.is_sent:
            self._pack()
        if leg == Leg.SHARE:
            self._sent.append(self._reducing[len(self._sent)].start_sharing())
        elif leg == Leg.REDUCE:
            assert isinstance(transport, SlicedTransport)
            self._reducing.append(transport.start_reducing(self._chunk(len(self._reducing)), self._divisor))
        else:
            chunk, divisor = self._chunk(len(self._sent)), self._divisor
            if self._half_precision:  # divided first, since the sum might overflow
                chunk, divisor = chunk.div_(divisor).half(), 1
                self._halves.append(chunk)
            self._sent.append(transport.start_sum(chunk, f"{self.name}.{len(self._sent)}", divisor))

    def wait_for_slices(self) -> None:
        """Wait until this rank's slices of `flat` hold the mean."""
        for reducing in self._reducing:
            reducing.wait()

    def receive(self) -> None:
        """Wait for all chunks, and make the result the parameters' gradients."""
        for pending in self._sent:
            pending.wait()
        for number, half in enumerate(self._halves):
            self._chunk(number).copy_(half)
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.grad = self.held[parameter].copy_(view) if parameter in self.held else view
        del self.flat  # so that zero_grad() frees it
        self._views, self._reducing, self._sent, self._halves, self.held = [], [], [], [], {}
        self.is_sent = False

    def _chunk(self, number: int) -> Tensor:
        return self.flat[self.chunks[number].start : self.chunks[number].stop]

    @torch.no_grad()
    def _pack(self) -> None:
        first = self.parameters[0]
        if any((p.dtype, p.device) != self._kind or p.numel() != len(span) for p, span in self.spans.items()):
            raise RunFailure(
                "A parameter's size, type or device has changed since the model was parallelized. Change it "
                "before that, or call bench.parallelize again."
            )
        self.unused = {parameter for parameter in self.parameters if parameter.grad is None}
        lone = self._lone_gradient()
        self.flat = first.new_empty(self.chunks[-1].stop) if lone is None else in_memory_order(lone, first)
        start = int(self.flat.storage_offset())
        for parameter, span in self.spans.items():
            view = self.flat.as_strided(parameter.shape, _strides(parameter), start + span.start).detach()
            gradient = parameter.grad
            if gradient is None:
                view.zero_()
            elif lone is None:
                view.copy_(gradient)
            parameter.grad = None
            self._views.append(view)
        self.is_sent = True

    def _lone_gradient(self) -> Tensor | None:
        """Return a gradient that fills the bucket alone, and so can travel from where the pass left it.

        It must have its memory to itself, but autograd may take a view of a tensor that it still needs.
        """
        gradient = self.parameters[0].grad
        if len(self.parameters) > 1 or gradient is None or tensors_on_memory(gradient) > 1:
            return None
        return gradient


class BucketedExchange:
    """Sends the buckets as a backward pass fills them.

    `express` carries the little that is needed at once, so that it queues behind no gradient.
    """

    def __init__(self, transport: Transport, express: Transport, options: EngineConfig) -> None:
        self.transport = transport
        self.express = express
        self.buckets: list[Bucket] = []
        self.bucket_of: dict[Tensor, Bucket] = {}
        # The agreed order of sending, which names a bucket once for each leg of each of its chunks.
        self.order: list[tuple[Bucket, Leg]] = []
        self._options = options
        self._turn = 0
        self._streams: set[torch.Stream] = set()  # in which this pass has made gradients on a GPU
        self._users: tuple[Mapping[Tensor, int], Tensor, Pending] | None = None
        self._counts = self._updates = 0  # of users so far, and this rank's updates by the last

    def add(self, parameters: Sequence[Tensor]) -> None:
        """Put further parameters into buckets, which go last. All ranks must add the same ones."""
        for group in self._options.cuts.into_buckets(parameters):
            bucket = Bucket(f"bucket.{len(self.buckets)}", group, self._options)
            self.buckets.append(bucket)
            self.bucket_of |= dict.fromkeys(group, bucket)
            self.order += [(bucket, Leg.WHOLE)] * len(bucket.chunks)

    def begin(self) -> None:
        """Prepare for a pass. All that the last one sent must have been received."""
        for bucket in self.buckets:
            bucket.missing = len(bucket.parameters)
        self._streams = set()

    def count(self, parameter: Tensor) -> None:
        """Count a gradient as whole, and send what is next in the order for as long as that is full."""
        self.bucket_of[parameter].missing -= 1
        if parameter.is_cuda:
            self._streams.add(torch.accelerator.current_stream(parameter.device))
        while self._turn < len(self.order) and not self.order[self._turn][0].missing:
            self._send_next()

    def send_the_rest(self, updates: int) -> None:
        """Start what is left of the exchange, with zeros for the gradients that this rank lacks.

        The ranks also count each parameter's users, and compare how many `updates` they have made.
        """
        while self._turn < len(self.order):
            self._send_next()
        self._turn = 0
        if self._options.find_unused and self.buckets:
            self._counts += 1
            self.wait_for_users(compares=self.buckets[0].flat.is_cpu or not self._counts % _ON_A_GPU_EVERY)
            self._updates = updates % _UPDATES_TOLD_APART
            places = {parameter: place for place, parameter in enumerate(self.bucket_of)}
            used = [parameter not in bucket.unused for parameter, bucket in self.bucket_of.items()]
            users = torch.tensor([*used, self._updates], dtype=torch.int32)
            users = users.to(self.buckets[0].flat.device, non_blocking=True)
            self._users = places, users, self.express.start_sum(users, f"users.{len(users)}")

    def is_used(self, parameter: Tensor) -> bool:
        """Return whether any rank sent a gradient for it. That takes no wait if this one did."""
        if not self._users or parameter not in self.bucket_of[parameter].unused:
            return True
        places, users, counting = self._users
        counting.wait()
        return bool(users[places[parameter]])

    def wait_for_users(self, compares: bool = True) -> None:
        """Wait for the last count of each parameter's users, which this rank may not have needed."""
        if not self._users:
            return
        _, users, counting = self._users
        counting.wait()
        if compares and int(users[-1]) != self._updates * self._options.world_size:
            raise RunFailure(
                "The ranks have made different numbers of updates, and so have drifted apart. All must call "
                "optimizer.step() alike. Put a backward pass that only some ranks make under no_sync()."
            )

    def receive(self, bucket: Bucket) -> None:
        """Wait for a bucket. Where no rank had a gradient none is left, since zeros would move the weight."""
        unused = [parameter for parameter in bucket.unused if not self.is_used(parameter)]
        bucket.receive()
        for parameter in unused:
            parameter.grad = None

    def receive_all(self) -> None:
        for bucket in reversed(dict.fromkeys(bucket for bucket, _ in reversed(self.order))):  # as they arrive
            self.receive(bucket)

    def _send_next(self) -> None:
        bucket, leg = self.order[self._turn]
        with _in_turn_with(self._streams):
            bucket.send(self.transport, leg)
        self._turn += 1


@contextmanager
def _in_turn_with(streams: set[torch.Stream]) -> Iterator[None]:
    """Have the block's work on a GPU follow all that these streams have been given, and precede the rest.

    A model that runs its branches in several streams gets their gradients in those. A bucket that holds some
    of each must wait for them all, and their memory must not be used anew before it has been packed.
    """
    if not streams:
        yield
        return
    current = torch.accelerator.current_stream(next(iter(streams)).device)
    for other in streams - {current}:
        current.wait_stream(other)
    yield
    for other in streams - {current}:
        other.wait_stream(current)


def in_memory_order(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Return a gradient's elements in the order in which its parameter stores them, as a view if possible."""
    if gradient.stride() != _strides(parameter):
        gradient = gradient.new_empty_strided(parameter.shape, _strides(parameter)).copy_(gradient)
    return gradient.detach().as_strided([gradient.numel()], [1])


def _strides(parameter: Tensor) -> tuple[int, ...]:
    """Return the strides that autograd gives its gradient: its own, unless they leave gaps or overlap."""
    if parameter.is_contiguous():
        return parameter.stride()
    return torch.empty_like(parameter, device="meta").stride()


def _one_after_another(lengths: Iterable[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))


def _memory_of(tensor: Tensor | None) -> int:
    assert tensor is not None
    return tensor.untyped_storage().data_ptr()
