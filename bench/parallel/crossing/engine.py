"""The engine of `bucketed` and `byteps`, which can leave a step's update to the next forward pass.

A bucket is updated by the thread of that pass, when it first uses one of the bucket's parameters. So there
is nothing to lock, and on a GPU the update is in the stream that needs it.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.parallel.adapter import ReplicaEngine
from bench.parallel.bucketed import Bucket, BucketedReplica
from bench.parallel.crossing import guards
from bench.parallel.crossing.order import Backward
from bench.parallel.engine import EngineConfig, LateUpdates
from bench.parallel.replica import Replica
from bench.system.collectives import all_gather_object
from bench.system.devices import Cpu
from bench.system.tensors.optimizers import restricted


class CrossingEngine(ReplicaEngine):
    crossing: "BucketCrossing | None" = None

    def drive(self, replica: Replica, options: EngineConfig) -> None:
        super().drive(replica, options)
        if options.cross_barrier:
            assert isinstance(replica, BucketedReplica)
            self.crossing = BucketCrossing(replica, self._trainable, options.device)
            for block in map(self._module.get_submodule, options.blocks):  # no guard works in compiled code
                nn.Module.register_forward_pre_hook(block, lambda block, _: guards.use(block.parameters()))

    def backward(self, loss: Tensor) -> None:
        if self.crossing:
            self.crossing.begin_backward()
        super().backward(loss)

    def finish_gradients(self) -> None:
        if self.crossing:
            self.crossing.finish_gradients()
        else:
            super().finish_gradients()

    def _update(self, clip: float | None) -> None:
        if self.crossing and self.crossing.is_on:
            assert clip is None
            self.zero_grad()
            self.crossing.defer_update()
        else:
            super()._update(clip)


class BucketCrossing:
    observer: LateUpdates

    def __init__(self, replica: BucketedReplica, trainable: Mapping[str, Tensor], device: Cpu) -> None:
        self.is_on = False
        self._replica, self._buckets = replica, replica.buckets
        self._names = {parameter: name for name, parameter in trainable.items()}
        self._device = device
        # All ranks wait for the buckets in this order, whichever they use, since a wait may be collective.
        self._by_need = self._buckets[::-1]
        self._late: list[Bucket] = []
        self._seconds_per_byte = 0.0
        # When the last backward pass began, filled each bucket and ended, and when its exchange did.
        self._marks: dict[Bucket | str, Any] = {}
        replica.on_full = self._mark

    def begin_backward(self) -> None:
        self._marks = {}
        self._mark("start")

    def finish_gradients(self) -> None:
        self._mark("end")
        if self.is_on:
            self._replica.start_exchange()
        else:
            self._replica.finish_gradients()
        self._mark("exchanged")

    def plan(self) -> float:
        passes = [
            found for found in all_gather_object(self._last_pass(), tuple[Backward, float] | None) if found
        ]
        if not self.is_on:  # the rank that waited least was not waiting for another
            backward, exposed = min(passes, key=lambda found: found[1])
            self._seconds_per_byte = backward.seconds_per_byte(exposed)
        slowest: Backward = max((backward for backward, _ in passes), key=lambda backward: backward.seconds)
        self._replica.order = [self._buckets[n] for n, _ in slowest.schedule(self._seconds_per_byte)]
        self._by_need = [self._buckets[n] for n in slowest.by_need()]
        return slowest.saving(self._seconds_per_byte)

    def defer_update(self) -> None:
        self._late = list(self._by_need)
        for bucket in self._late:
            guards.guard(bucket.parameters, partial(self._update_up_to, bucket))

    def finish(self) -> None:
        if self._late:
            self._update_up_to(self._late[-1])

    def _update_up_to(self, wanted: Bucket) -> None:
        # As the optimizer would run between steps, whatever the forward pass has switched on.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self._device.name, enabled=False):
            while wanted in self._late:
                self._update(self._late.pop(0))

    def _update(self, bucket: Bucket) -> None:
        guards.release(bucket.parameters)
        with self.observer.waiting():
            bucket.receive()
            self._replica.drop_unused(bucket)
        with self.observer.updating({self._names[p]: p.grad for p in bucket.parameters}):
            with restricted(self._replica.optimizer, bucket.parameters):
                self._replica.optimizer.step()
            for parameter in bucket.parameters:
                parameter.grad = None

    def _mark(self, moment: Bucket | str) -> None:
        self._marks[moment] = self._device.mark()

    def _last_pass(self) -> tuple[Backward, float] | None:
        """With how long its exchange went on after it. None on a rank that had no micro-batch."""
        marks, self._marks = self._marks, {}
        if "start" not in marks:
            return None
        times = dict(zip(marks, self._device.seconds(list(marks.values())), strict=True))
        start, end = times["start"], times["end"]
        ready = [times.get(bucket, end) - start for bucket in self._buckets]
        chunks = [bucket.chunk_bytes for bucket in self._buckets]
        return Backward(chunks, ready, end - start), times["exchanged"] - end
