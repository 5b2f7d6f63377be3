"""Hands the twin the data of the ranks' step, and says in its update where that is not certain."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.errors import plural
from bench.probe.batches import Place
from bench.probe.hooks import Arguments
from bench.system.tensors import tensors_in
from bench.verify.sketch import real
from bench.verify.twin.counterparts import Counterparts
from bench.verify.twin.data_side import DataSide
from bench.verify.twin.draws import DrawsAndNorms
from bench.verify.twin.events import Event, LossPath, Operand
from bench.verify.twin.handover import PADDED, Handover
from bench.verify.twin.loader_feeding import Feed
from bench.verify.twin.padding import SeparateCalls

if TYPE_CHECKING:
    from bench.verify.twin.twin import Twin

_REPLACED = (
    "The twin was handed the ranks' inputs where they enter the model or the loss, so what the script does "
    "to a batch before that was not compared."
)
_PADDING_MATTERS = (
    "The output of {} depends on how far a batch is padded, and one process pads to the largest of all the "
    "ranks' samples. The twin was made to call it on each rank's batch by itself."
)


class _Handing(NamedTuple):
    """What hands over one step."""

    ranks: Counterparts
    inputs: Handover
    draws: DrawsAndNorms
    early_draws: list[str]  # why some numbers that were drawn before a model's call were not the ranks'


class TwinData(DataSide):
    """Gives the twin the ranks' inputs, labels and draws."""

    _listener: "Twin"

    def __init__(self, listener: "Twin", feed: Feed) -> None:
        super().__init__(listener)
        self._feed = feed
        self._model_gives_loss = False  # in this step
        self._separately: SeparateCalls | None = None  # for the running call, if it has further padding
        self._padding_matters = False

    @cached_property
    def _of_this_step(self) -> _Handing:
        listener, step = self._listener, self._feed.present()
        passes = [rank.passes for rank in step.updates]
        ranks = Counterparts(step.data, passes, listener.spec.strategy.interleaved)
        return _Handing(ranks, Handover(ranks, listener.update), DrawsAndNorms(ranks, listener.update), [])

    @property
    def _step(self) -> _Handing:
        self._of_this_step.ranks.loaded_sizes = self._feed.sizes
        return self._of_this_step

    def on_call(self, name: str, is_training: bool, given: Arguments) -> Arguments | None:
        replaced = super().on_call(name, is_training, given)
        step = self._step
        is_padded = is_training and step.inputs.is_padded and self._call is not None
        self._separately = SeparateCalls(step.ranks, name, replaced or given) if is_padded else None
        return replaced

    def on_inputs(self, call: Event) -> dict[Place, Tensor]:
        return self._step.inputs.call(call)

    def during_call(self, module: nn.Module) -> AbstractContextManager[object]:
        if self._separately and self._listener.is_on and not self._listener.is_in_model:
            self._separately.prepare(module)
        return nullcontext()

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        call, listener = self._call, self._listener
        if call and call.is_training and listener.is_on and self._name_of(module) == call.name:
            self._model_gives_loss |= any(t.requires_grad and not t.dim() for t in tensors_in(output))
        super().after_call(module, args, kwargs, output)
        if call and self._padding_matters:
            separately, self._separately, self._padding_matters = self._separately, None, False
            with listener.as_ours():
                if separately and separately.replace(module, output):
                    listener.update.notes["padding"] = _PADDING_MATTERS.format(call.name)
                    listener.update.called_apart.add(call.name)
                else:
                    listener.update.doubt(f"{PADDED}, and that changes the output of {call.name}")

    def on_output(self, output: Event) -> None:
        self._padding_matters = output.is_training and self._step.inputs.output(output)
        if not self._padding_matters:
            self._separately = None

    def on_operand(self, operand: Operand) -> Tensor | None:
        return self._step.inputs.operand(operand)

    def on_drawn(self, draw: Event) -> None:
        step, callers = self._step, self._listener.callers
        # Like dropout's, the masks of stochastic depth are a matter for a note.
        layer = type(callers[-1]).__name__ if callers else ""
        is_mask = draw.name.startswith("bernoulli") or "drop" in layer.lower()
        is_unchecked = self._operands.is_open
        given, doubt = step.draws.draw(draw, is_mask, is_unchecked)
        if given is not draw.tensors[()]:
            draw.tensors[()].copy_(given)
        if doubt:
            step.inputs.has_other_draws = True
            if draw.is_training or is_unchecked:
                self._listener.update.doubt(doubt, is_draw=True)
            else:
                step.early_draws.append(doubt)

    def on_batch_norm(self, normalize: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """Normalize each rank's share of the batch by its own statistics, as under DDP."""
        listener = self._listener
        shares = listener.guarded(self._shares_of, torch.is_grad_enabled(), batch)
        if len(shares) < 2:
            return normalize(batch)
        result = torch.cat([normalize(batch[share]) for share in shares])[torch.cat(shares).argsort()]
        if not listener.step and torch.is_grad_enabled():  # a note says how much that matters
            with torch.no_grad():
                whole = real(normalize(batch))
                module = self._name_of(listener.callers[-1]) if listener.callers else "a batch norm"
                change = float((real(result) - whole).norm() / whole.norm()), module
            if whole.any():
                listener.update.batch_norm = max(change, listener.update.batch_norm or change)
        return result

    def _shares_of(self, is_training: bool, batch: Tensor) -> list[Tensor]:
        norm = self._norm_event(is_training, batch)
        return [share.to(batch.device) for share in self._step.draws.shares(norm)] if norm else []

    def on_loss(self, path: LossPath) -> None:
        step = self._step
        step.inputs.end_pass(path)
        step.draws.end_pass()
        step.ranks.end_pass()
        if self._listener.update.passes > step.ranks.passes_needed > 0:
            self._feed.relaunch_interleaved()

    def on_step_end(self) -> None:
        update, step, feed = self._listener.update, self._step, self._feed
        ranks, needed = feed.present().updates, step.ranks.passes_needed
        if update.passes != needed:
            made = plural(update.passes, "backward pass")
            update.doubt(f"the twin made {made} where the ranks made {needed}")
        if len({(rank.calls, rank.passes) for rank in ranks}) > 1:
            update.doubt("the ranks did not all make the same passes")
        if feed.doubt:
            update.doubt(feed.doubt, is_draw=True)
        if step.inputs.has_replaced:
            update.notes["replaced"] = _REPLACED
            if not (self._model_gives_loss or step.inputs.has_same_losses):
                update.doubt("its inputs were replaced, and its loss may use others that could not be")
        # What is drawn outside the models shows in their inputs, or on the way from them to the loss.
        unseen = {source for rank in ranks for source in rank.unseen_randomness}
        if not step.inputs.has_same_losses:
            unseen |= {source for data in step.ranks.ranks for source in data.drawn_outside}
            for doubt in step.early_draws[:1]:
                update.doubt(doubt, is_draw=True)
        for source in sorted(unseen):
            update.doubt(f"the step draws from {source}, which cannot be handed over", is_draw=True)
        update.slices_batches = feed.slices_batches
        update.is_enlarged |= feed.is_enlarged
        del self._of_this_step
        self._model_gives_loss = feed.is_enlarged = False
