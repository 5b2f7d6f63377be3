"""The engine of `bucketed` and `byteps`, which can leave a step's update to the next forward pass.

In a step that crosses the barrier, `finish_gradients` only starts the exchange, and `step` only puts a guard
on each parameter. A bucket is then received and updated by the thread of the next forward pass, when that
first uses one of the bucket's parameters. So there is nothing to lock, and on a GPU the update is in the
stream that needs it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.parallel.bucketed import Bucket, BucketedReplica
from bench.parallel.crossing import guards
from bench.parallel.crossing.barrier import Barrier
from bench.parallel.crossing.order import Backward
from bench.parallel.engine import Engine, EngineConfig, EngineFactory, OptimizerFactory
from bench.parallel.replica import Attach
from bench.parallel.replica_engine import ReplicaEngine
from bench.system.collectives import all_gather_object
from bench.system.tensors.updates import restricted


class CrossingEngine(ReplicaEngine):
    """Drives a `BucketedReplica`, and is the `Crossing` of its own barrier."""

    replica: BucketedReplica

    def __init__(
        self, attach: Attach, model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig
    ) -> None:
        super().__init__(attach, model, make_optimizer, options)
        assert isinstance(self.replica, BucketedReplica)
        self.barrier = Barrier(self, options.always_cross)
        self._device = options.device
        self._buckets = self.replica.buckets
        self._names = {parameter: name for name, parameter in self._trainable.items()}
        # All ranks wait for the buckets in this order, whichever they use, since a wait may be collective.
        self._by_need = self._buckets[::-1]
        self._late: list[Bucket] = []  # those that still await their update
        self._seconds_per_byte = 0.0
        # When the last backward pass began, filled each bucket and ended, and when its exchange did.
        self._marks: dict[Bucket | str, Any] = {}
        self.replica.on_full = self._mark
        for block in map(model.get_submodule, options.blocks):  # no guard works in compiled code
            nn.Module.register_forward_pre_hook(block, lambda block, _: guards.use(block.parameters()))

    def backward(self, loss: Tensor) -> None:
        self.barrier.finish_updates()  # the pass needs the buckets back
        self._marks = {}
        self._mark("start")
        super().backward(loss)

    def finish_gradients(self) -> None:
        if self.barrier.has_late_updates:
            # This rank had no pass. Like the others, it must join the broadcast of the buffers first.
            with self.accumulating(last=False):
                self.barrier.finish_updates()
        self._mark("end")
        if self.barrier.is_crossed:
            self.replica.start_exchange()
        else:
            self.replica.finish_gradients()
        self._mark("exchanged")

    def plan(self) -> float:
        passes = list(filter(None, all_gather_object(self._last_pass(), tuple[Backward, float] | None)))
        if not self.barrier.is_crossed:  # the rank that waited least was not waiting for another
            backward, exposed = min(passes, key=lambda found: found[1])
            self._seconds_per_byte = backward.seconds_per_byte(exposed)
        slowest: Backward = max((backward for backward, _ in passes), key=lambda backward: backward.seconds)
        self.replica.order = [self._buckets[n] for n, _ in slowest.schedule(self._seconds_per_byte)]
        self._by_need = [self._buckets[n] for n in slowest.by_need()]
        return slowest.saving(self._seconds_per_byte)

    def make_late_updates(self) -> None:
        if self._late:
            self._update_up_to(self._late[-1])

    def _update(self, clip: float | None) -> None:
        if not self.barrier.is_crossed:
            super()._update(clip)
            return
        if clip is not None:
            raise ValueError("Clipping needs the whole gradient. Begin the step with needs_update=True.")
        self.zero_grad()
        self.barrier.has_late_updates = True
        self._late = list(self._by_need)
        for bucket in self._late:
            guards.guard(bucket.parameters, partial(self._update_up_to, bucket))

    def _update_up_to(self, wanted: Bucket) -> None:
        # As the optimizer would run between steps, whatever the forward pass has switched on.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self._device.name, enabled=False):
            while wanted in self._late:
                self._update_bucket(self._late.pop(0))

    def _update_bucket(self, bucket: Bucket) -> None:
        guards.release(bucket.parameters)
        with self.barrier.listener.waiting():
            bucket.receive()
            self.replica.drop_unused(bucket)
        with self.barrier.listener.updating({self._names[p]: p.grad for p in bucket.parameters}):
            with restricted(self.optimizer, bucket.parameters):
                self.optimizer.step()
            for parameter in bucket.parameters:
                parameter.grad = None

    def _mark(self, moment: Bucket | str) -> None:
        self._marks[moment] = self._device.mark()

    def _last_pass(self) -> tuple[Backward, float] | None:
        """Return the last backward pass's timing and how long the exchange outlasted it, if there was one."""
        marks, self._marks = self._marks, {}
        if "start" not in marks:
            return None
        times = dict(zip(marks, self._device.seconds(list(marks.values())), strict=True))
        start, end = times["start"], times["end"]
        ready = [times.get(bucket, end) - start for bucket in self._buckets]
        chunks = [bucket.chunk_bytes for bucket in self._buckets]
        return Backward(chunks, ready, end - start), times["exchanged"] - end


def crossable(attach: Attach) -> EngineFactory:
    """Return what makes the engine for a bucketed replica: one that can cross, if the options allow it."""

    def make(model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> Engine:
        kind = CrossingEngine if options.cross_barrier else ReplicaEngine
        return kind(attach, model, make_optimizer, options)

    return make
