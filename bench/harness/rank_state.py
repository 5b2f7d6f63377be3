"""What a user's model keeps on each rank besides its weights, and which of it follows rank 0.

Each rank has attributes of its own, as under DDP, also where one process plays several: they are then
swapped in and out as the ranks take turns. Under `reduction=exact` they act as buffers do: each micro-batch
starts from rank 0's, and those that the first one leaves stay.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from bench.errors import RunFailure, listed
from bench.harness.callback import Callback
from bench.harness.spec import TrainSpec
from bench.harness.state.attributes import Changes, Snapshot, lost_in
from bench.harness.workloads.plan import MicroBatch, Step
from bench.parallel.engine import Engine, Settings
from bench.system.collectives import all_gather_object, broadcast_bytes
from bench.system.tensors import named_trainable
from bench.system.tensors.buffers import Layout, lay_out, layout_of


class RankState(Callback):
    """Gives each pass the attributes that it should see. Make it while the model is as it was built."""

    def __init__(self, model: nn.Module, spec: TrainSpec) -> None:
        workload, ranks, exact = spec.workload, spec.ranks, spec.config.reduction == "exact"
        self._shares_buffers = spec.shares_buffers
        self.attributes = workload.attributes_of(model)
        self._model = model
        self._is_fixed = not workload.may_keep_state
        self.checkpoint_key = None if self._is_fixed else "attributes"
        self._ranks = ranks
        self._exact = exact
        self._layout: Layout | None = None  # rank 0's, as last sent
        # The rank whose attributes the model has now, and those of the others.
        self._loaded = ranks[0]
        self._waiting = {} if exact else dict.fromkeys(ranks[1:], self.attributes.snapshot())
        self._to_leave: Snapshot | None = None  # what the step is to leave, where later passes do not count
        # The attributes at the start of an exact step, and its passes so far.
        self._at_start = self.attributes.snapshot(())
        self._micro_batches = 0
        self.notes: list[str] = []

    def setup(self, engine: Engine) -> None:
        self._trainable = named_trainable(self._model)  # only now, since the engine may have replaced them

    def by_rank(self) -> Mapping[int, Snapshot]:
        """Return the attributes of each rank that this process plays. Call it between steps."""
        return dict.fromkeys(self._ranks, self.attributes.snapshot()) | self._waiting

    def before_step(self, step: Step) -> bool:
        if self._is_fixed:
            return False
        for name, parameter in named_trainable(self._model).items():
            if parameter is not self._trainable.get(name):
                raise RunFailure(
                    f"the model made {name} trainable after it was built, so no optimizer knows of it. "
                    "Have the factory return every parameter that will ever train with requires_grad=True"
                )
        if dist.get_world_size() > 1 and self._shares_buffers(step.index):
            self._follow_rank_0()
        if self._exact:
            self._at_start = self.attributes.snapshot()
            self._micro_batches = 0
        return False

    def before_forward(self, batch: MicroBatch) -> None:
        if self._is_fixed:
            return
        if batch.is_filler:
            self._to_leave = self.attributes.snapshot()
        elif not self._exact:
            self._load(batch.rank)
        elif self._micro_batches:
            self._to_leave = self._to_leave or self.attributes.snapshot()
            self.attributes.restore(self._at_start)
        self._micro_batches += 1

    def after_exchange(self, settings: Sequence[Settings]) -> None:
        if self._to_leave:
            self.attributes.restore(self._to_leave)
            self._to_leave = None
        self._load(self._ranks[0])

    def state_dict(self) -> list[Any]:
        """Gather what has changed in each rank's attributes since the model was built."""
        played = [self.attributes.changes(snapshot) for snapshot in self.by_rank().values()]
        # As JSON, since a generator's state has integers beyond 64 bits.
        return [changes for text in all_gather_object(json.dumps(played)) for changes in json.loads(text)]

    def load_state_dict(self, state: list[Any]) -> None:
        for rank in reversed(self._ranks):
            changes = state[rank % len(state)]
            if isinstance(changes, list):  # checkpoint format 1: each module's plain numbers, in order
                paths = (f"model.{path}".rstrip(".") for path, _ in self._model.named_modules())
                changes = dict(zip(paths, changes, strict=False))
            self.attributes.apply(changes)
            self._note_losses(changes, "saved in the checkpoint", "are not those of an uninterrupted run")
            if rank in self._waiting:
                self._waiting[rank] = self.attributes.snapshot()
        was_kept_otherwise = isinstance(state[0], list) and (self._exact or len(self._ranks) > 1)
        if was_kept_otherwise and self.attributes.changes(self.attributes.snapshot()):
            self.notes.append(
                "The checkpoint is of format 1, when every pass in a process moved one set of the model's "
                "attributes. If a pass reads them, the weights are not those of an uninterrupted run. "
                "For those, use replay= on this folder."
            )

    def _note_losses(self, changes: Changes, done: str, consequence: str) -> None:
        names = lost_in(changes)
        if names and not any(done in note for note in self.notes):
            self.notes.append(
                f"{listed(names[:3])} could not be {done}. If a pass reads what an earlier one left there, "
                f"the weights {consequence}. Keep such state in numbers, tensors, lists or dicts."
            )

    def _load(self, rank: int) -> None:
        if rank != self._loaded:
            self._waiting[self._loaded] = self.attributes.snapshot()
            self.attributes.restore(self._waiting.pop(rank))
            self._loaded = rank

    def _follow_rank_0(self) -> None:
        """Make room for rank 0's buffers, which may have been resized while this rank was idle.

        A backend sends only their values. In an exact run, rank 0's attributes come along.
        """
        if dist.get_rank() == 0:
            before = self._layout
            layout = self._layout = layout_of(self._model)
            changes = self.attributes.changes(self.attributes.snapshot()) if self._exact else None
            self._note_losses(changes or {}, "sent to the other ranks", "depend on the number of ranks")
            broadcast_bytes(json.dumps([None if layout == before else layout, changes]).encode())
            return
        layout, changes = json.loads(broadcast_bytes(b""))
        self._layout = self._layout if layout is None else layout
        if changes is not None:
            self.attributes.apply(changes)
        lay_out(self._model, self._layout or {})
