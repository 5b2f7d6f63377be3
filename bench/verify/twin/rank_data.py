"""Records the data of a rank's steps for the twin, and lists its epochs after them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench.probe import generators
from bench.probe.hooks import Listener, listening
from bench.probe.shards import is_ordinary
from bench.system.tensors import fingerprint, is_dense
from bench.verify.evidence import LEAST_ELEMENTS
from bench.verify.twin import listing, protocol
from bench.verify.twin.data_side import DataSide
from bench.verify.twin.loader_recording import LoaderRecording
from bench.verify.twin.protocol import RELEASED, Event, Inputs

if TYPE_CHECKING:
    from bench.verify.twin.recorder import Recorder

_MOST_BYTES_A_STEP = 2**30
# Of one model in one pass. Any more are an evaluation's.
_MOST_CALLS_WITHOUT_GRADIENTS = 8


class RankData(DataSide, Listener):
    """Keeps all that goes into one rank's step, and posts it as `3/rank0.data`."""

    _listener: "Recorder"

    def __init__(self, listener: "Recorder") -> None:
        super().__init__(listener)
        self._loaders = LoaderRecording(lambda: listener.is_on, self._loading)
        self._unseen = generators.UnseenDraws()
        self._is_setting_up = True  # so that what it draws is no part of a step
        self._inputs = Inputs()
        self._bytes_kept = 0  # in this step's inputs
        generators.track_numpy_generators()
        listening(self)

    def on_new_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if not (self._listener.step or self._listener.update.passes):
            self._is_setting_up = True
            self._listener.guarded(self._unseen.restart)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Leave a loader to itself. What it draws reaches the twin with the samples."""
        with self._listener.paused(), self._unseen.seen():
            yield
            if self._is_setting_up:  # the first step may begin with this batch
                self._unseen.restart()

    def on_inputs(self, call: Event) -> dict[str, Tensor]:
        update = self._listener.update
        self._is_setting_up &= not call.is_training
        self._loaders.on_model_call(call.is_training)
        if call.is_training and sum(tensor.numel() for tensor in call.tensors.values()) >= LEAST_ELEMENTS:
            update.evidence.inputs.append(tuple(map(fingerprint, call.tensors.values())))
        earlier = self._inputs.events.get((update.passes, call.kind), ())
        if call.is_training or len(earlier) < _MOST_CALLS_WITHOUT_GRADIENTS:
            self._keep(call)
        return {}

    def on_draw(self, name: str, draw: Callable[[], Tensor]) -> Tensor:
        with self._listener.paused(), self._unseen.seen():
            drawn = draw()
        self._listener.guarded(self._keep, Event(name, torch.is_grad_enabled(), {"": drawn}))
        return drawn

    def on_target(self, target: Event) -> Tensor:
        self._keep(target)
        return target.tensors[""]

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        listener = self._listener
        if listener.callers:
            self._inputs.batch_norms.add(listener.models.name_of(listener.callers[-1]))
        return normalize(batch)

    def _keep(self, event: Event) -> None:
        """Add an event to the step's inputs, with copies of its tensors."""
        update = self._listener.update
        tensors = {
            key: t for key, t in event.tensors.items() if is_ordinary(t) and is_dense(t) and not t.is_meta
        }
        self._bytes_kept += sum(tensor.nbytes for tensor in tensors.values())
        if self._bytes_kept > _MOST_BYTES_A_STEP:
            update.unseen_randomness.add("more than 1 GiB of inputs and draws")
            return
        with suppress(RuntimeError):
            copies = {place: tensor.detach().to("cpu", copy=True) for place, tensor in tensors.items()}
            for copy in copies.values():
                copy.data_ptr()  # this raises under vmap, where a tensor has no memory of its own
            kept = self._inputs.events.setdefault((update.passes, event.kind), [])
            kept.append(event._replace(tensors=copies))

    def on_pass_end(self) -> None:
        self._loaders.on_pass_end()

    def forget_passes(self) -> None:
        """Drop what has gone into the step's passes so far, since they were a rehearsal."""
        self._inputs = Inputs()
        self._bytes_kept = 0
        self._unseen.restart()

    def on_step_end(self) -> None:
        listener = self._listener
        self._is_setting_up = False
        inputs, self._inputs = self._inputs, Inputs()
        self._bytes_kept = 0
        self._loaders.take(inputs)
        listener.update.batches = [loaded.batch for loaded in inputs.batches]
        listener.update.unseen_randomness |= self._unseen.take()
        if not listener.mailbox.has(RELEASED):
            listener.mailbox.post(f"{listener.step}/{listener.name}.data", inputs)

    def cut_short(self) -> None:
        """End the epoch at its next batch, so that the next one is seen to begin."""
        self._loaders.cut_short()

    def post_epochs(self, world_size: int) -> None:
        """List an epoch of each loader that trains, and post that."""
        listener = self._listener
        spec, mailbox = listener.spec, listener.mailbox
        listed = None
        seconds = listing.time_allowed(spec.timeout)
        has_crashed = listener.step < spec.steps and hasattr(sys, "last_value")
        # A launch in float32 follows one that has judged the data.
        if not (spec.strategy.in_float32 or has_crashed):
            with suppress(Exception):  # the verdict then says that the epoch was not judged
                digests = self._loaders.dataset_digests()
                mailbox.post(f"{protocol.DATASETS}.{listener.name}", digests)
                by_index = listing.known_by_index(mailbox, world_size, digests, seconds)
                listed = self._loaders.list_epochs(by_index, seconds)
        mailbox.post(f"{protocol.EPOCHS}.{listener.name}", listed)
