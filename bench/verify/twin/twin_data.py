"""Hands the twin the data of the ranks' step."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bench.errors import plural
from bench.probe.hooks import Listener, listening
from bench.system.tensors import tensors_in
from bench.verify.sketch import real
from bench.verify.twin.data_side import DataSide
from bench.verify.twin.handover import Handover
from bench.verify.twin.layout import RowLayout, Source
from bench.verify.twin.loader_feeding import Feed
from bench.verify.twin.protocol import Event

if TYPE_CHECKING:
    from bench.verify.twin.twin import Twin

_REPLACED = (
    "The twin was handed the ranks' inputs where they enter the model, so what the script does to a batch "
    "before that was not compared."
)


class TwinData(DataSide, Listener):
    """Gives the twin the ranks' inputs and draws, and notes in its `update` where that is not certain."""

    _listener: "Twin"

    def __init__(self, listener: "Twin", feed: Feed) -> None:
        super().__init__(listener)
        self._feed = feed
        self._model_gives_loss = False  # in this step
        listening(self)

    @cached_property
    def _handover(self) -> Handover:
        """That of the present step."""
        updates, _, inputs = self._feed.present()
        passes = [rank.passes for rank in updates]
        return Handover(inputs, passes, self._listener.spec.strategy.interleaved, self._listener.update)

    def on_inputs(self, call: Event) -> dict[str, Tensor]:
        return self._handover.call(call, has_loaded=bool(self._feed.sizes))

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._listener.is_on and torch.is_grad_enabled() and len(self._listener.callers) == 1:
            self._model_gives_loss |= any(t.requires_grad and not t.dim() for t in tensors_in(output))

    def on_draw(self, name: str, draw: Callable[[], Tensor]) -> Tensor:
        own = draw()
        if own.is_meta:
            return own
        # Like dropout's, the masks of stochastic depth are a matter for a note.
        layer = type(self._listener.callers[-1]).__name__ if self._listener.callers else ""
        is_mask = name.startswith("bernoulli") or "drop" in layer.lower()
        event = Event(name, torch.is_grad_enabled(), {"": own})
        given = self._listener.guarded(lambda: self._handover.draw(event, is_mask))
        return own if given is own else self._listener.guarded(own.copy_, given)

    def on_target(self, target: Event) -> Tensor:
        return self._handover.target(target)

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """Normalize each rank's share of the batch by its own statistics, as under DDP."""
        module = self._listener.models.name_of(self._listener.callers[-1]) if self._listener.callers else ""
        if module not in self._feed.present().data[0].batch_norms:
            return normalize(batch)
        loaded = {Source(0, rank): size for rank, size in enumerate(self._feed.sizes)}
        shares = (self._handover.layout or RowLayout.joined(loaded)).shares(len(batch))
        if not shares and torch.is_grad_enabled():
            self._listener.update.doubt(f"the ranks' shares of the batch of {module} could not be told apart")
        if len(shares) < 2:
            return normalize(batch)
        shares = [share.to(batch.device) for share in shares]
        result = torch.cat([normalize(batch[share]) for share in shares])[torch.cat(shares).argsort()]
        if not self._listener.step and torch.is_grad_enabled():  # a note says how much that matters
            with torch.no_grad():
                whole = real(normalize(batch))
                change = float((real(result) - whole).norm() / whole.norm()), module
            if whole.any():
                self._listener.update.batch_norm = max(change, self._listener.update.batch_norm or change)
        return result

    def on_pass_end(self) -> None:
        self._handover.end_pass()
        if self._listener.update.passes > self._handover.passes_needed > 0:
            self._feed.relaunch_interleaved()

    def on_step_end(self) -> None:
        update, handover = self._listener.update, self._handover
        ranks = self._feed.present().updates
        if update.passes != handover.passes_needed:
            made = plural(update.passes, "backward pass")
            update.doubt(f"the twin made {made} where the ranks made {handover.passes_needed}")
        if len({(rank.calls, rank.passes) for rank in ranks}) > 1:
            update.doubt("the ranks did not all make the same passes")
        if handover.has_replaced:
            update.notes["replaced"] = _REPLACED
            if not self._model_gives_loss:
                update.doubt("its inputs were replaced, and its loss may use others that could not be")
        for source in sorted({source for rank in ranks for source in rank.unseen_randomness}):
            update.doubt(f"the step draws from {source}, which cannot be handed over", is_draw=True)
        update.slices_batches = self._feed.slices_batches
        update.is_enlarged |= self._feed.is_enlarged
        del self._handover
        self._model_gives_loss = self._feed.is_enlarged = False
