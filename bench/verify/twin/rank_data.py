"""Records the data of a rank's steps for the twin, and lists its epochs after them."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bench.probe import generators
from bench.probe.batches import Place
from bench.system.tensors import fingerprint
from bench.verify.evidence import LEAST_ELEMENTS
from bench.verify.twin import listing, protocol
from bench.verify.twin.data_side import DataSide
from bench.verify.twin.evaluations import Evaluations
from bench.verify.twin.events import Event, LossPath, Operand, StepData
from bench.verify.twin.loader_recording import LoaderRecording
from bench.verify.twin.protocol import RELEASED

if TYPE_CHECKING:
    from bench.verify.twin.recorder import Recorder

_MOST_BYTES_A_STEP = 2**30
# Of one kind in one pass. Any more are an evaluation's.
_MOST_CALLS_WITHOUT_GRADIENTS = 8
_MOST_DRAWS_WITHOUT_GRADIENTS = 256


class RankData(DataSide):
    """Keeps all that goes into one rank's step, and posts it."""

    _listener: "Recorder"

    def __init__(self, listener: "Recorder") -> None:
        super().__init__(listener)
        self.evaluations = Evaluations(listener)
        self._loaders = LoaderRecording(listener, self._loading, self.evaluations)
        self._unseen = generators.UnseenDraws()
        self._is_setting_up = True  # so that what it draws is no part of a step
        self._is_resumed = False
        # Of this step:
        self._data = StepData()
        self._passes = self._bytes_kept = 0
        generators.track_numpy_generators()

    def on_new_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if not (self._listener.step or self._passes):
            self._is_setting_up = True
            self._listener.guarded(self._unseen.restart)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Leave a loader to itself. What it draws reaches the twin with the samples."""
        with self._listener.paused():
            if threading.current_thread() is not threading.main_thread():
                yield
                return
            with self._unseen.seen():
                yield
                if self._is_setting_up:  # the first step may begin with this batch
                    self._unseen.restart()

    def on_inputs(self, call: Event) -> dict[Place, Tensor]:
        self._is_setting_up &= not call.is_training
        self._loaders.on_model_call(call.is_training)
        batched = [tensor for tensor in call.tensors.values() if tensor.dim()]
        if call.is_training:
            self.evaluations.on_training()
            self._data.drawn_outside |= self._unseen.take()
            if sum(tensor.numel() for tensor in batched) >= LEAST_ELEMENTS:
                self._listener.update.evidence.inputs.append(tuple(map(fingerprint, batched)))
        self._keep(call, _MOST_CALLS_WITHOUT_GRADIENTS)
        return {}

    def on_output(self, output: Event) -> None:
        if output.is_training:
            self._listener.update.unseen_randomness |= self._unseen.take()
            self._keep(output)

    def on_operation(self, name: str, run: Callable[..., Any], given: Any) -> Any:
        self.evaluations.on_operation(run)
        return super().on_operation(name, run, given)

    def on_operand(self, operand: Operand) -> None:
        return None

    def on_draw(self, name: str, draw: Callable[[], Tensor], generator: torch.Generator | None) -> Tensor:
        def seen() -> Tensor:
            with self._listener.paused(), self._unseen.seen():
                return draw()

        return super().on_draw(name, seen, generator)

    def on_drawn(self, draw: Event) -> None:
        self._keep(draw, _MOST_DRAWS_WITHOUT_GRADIENTS)

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        norm = self._listener.guarded(self._norm_event, torch.is_grad_enabled(), batch)
        if norm:
            self._listener.guarded(self._keep, norm, _MOST_CALLS_WITHOUT_GRADIENTS)
        return normalize(batch)

    def _keep(self, event: Event, most_without_gradients: int = 0) -> None:
        """Add an event to the step's data, with copies of its tensors."""
        kept = self._data.events.setdefault((self._passes, event.kind), [])
        size = sum(tensor.nbytes for tensor in event.tensors.values())
        has_enough = len(kept) >= most_without_gradients or self._bytes_kept + size > _MOST_BYTES_A_STEP / 2
        if has_enough and not event.is_training:
            return
        self._bytes_kept += size
        if self._bytes_kept > _MOST_BYTES_A_STEP:
            self._listener.update.unseen_randomness.add("more than 1 GiB of inputs and draws")
            return
        copies = {place: tensor.detach().to("cpu", copy=True) for place, tensor in event.tensors.items()}
        kept.append(event._replace(tensors=copies))

    def on_loss(self, path: LossPath) -> None:
        if not (self._listener.step or self._passes):
            self._is_resumed = any(map(_has_trained, self._listener.models.optimizers()))
        self._data.losses[self._passes] = path
        self._passes += 1
        self._loaders.on_pass_end()

    def forget_passes(self) -> None:
        """Drop the step's passes so far, which have turned out to be a rehearsal."""
        self._data = StepData()
        self._passes = self._bytes_kept = 0
        self._listener.update.unseen_randomness.clear()
        self._unseen.restart()

    def on_step_end(self) -> None:
        listener = self._listener
        self._is_setting_up = False
        data, self._data = self._data, StepData()
        self._passes = self._bytes_kept = 0
        self._loaders.take(data)
        listener.update.batches = [loaded.batch for loaded in data.batches]
        data.drawn_outside |= self._unseen.take()
        if not listener.mailbox.has(RELEASED):
            listener.mailbox.post(f"{listener.step}/{listener.name}.data", data)

    # After the steps.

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
                names = listing.as_on_rank_0(mailbox, listener.name, list(digests), seconds)
                digests = {names[series]: digest for series, digest in digests.items()}
                mailbox.post(f"{protocol.DATASETS}.{listener.name}", digests)
                alike = listing.known_by_index(mailbox, world_size, digests, seconds)
                by_index = {series for series, name in names.items() if name in alike}
                epochs = self._loaders.list_epochs(by_index, seconds, self._is_resumed)
                listed = {names[series]: epoch for series, epoch in epochs.items()}
        mailbox.post(f"{protocol.EPOCHS}.{listener.name}", listed)


def _has_trained(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether an optimizer has the state of earlier updates. Some make an empty one at once."""
    states = [state for state in optimizer.state.values() if isinstance(state, dict) and state]
    return any(bool(state.get("step", True)) for state in states[:1])
