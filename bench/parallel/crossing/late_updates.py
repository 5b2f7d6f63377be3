"""The engine of `bucketed` and `byteps`, which can leave a step's update to the next forward pass.

In a step that crosses the barrier, `finish_gradients` only starts the exchange, and `step` only puts a guard
on each parameter. A bucket is then received and updated by the thread of the next forward pass, when that
first uses one of the bucket's parameters. So there is nothing to lock, and on a GPU the update is in the
stream that needs it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.parallel.barrier import Barrier
from bench.parallel.bucketed import Bucket, BucketedEngine, Connect
from bench.parallel.crossing import guards
from bench.parallel.crossing.order import Backward
from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory
from bench.system.collectives import all_gather_object
from bench.system.tensors.updates import restricted


class CrossingEngine(BucketedEngine):
    """It is the `Crossing` of its own barrier."""

    def __init__(
        self, connect: Connect, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig
    ) -> None:
        super().__init__(connect, module, make_optimizer, options)
        self.barrier = Barrier(self, options.always_cross)
        self._device = options.device
        self._names = {parameter: name for name, parameter in self._trainable.items()}
        # All ranks wait for the buckets in this order, whichever they use, since a wait may be collective.
        self._by_need = self.buckets[::-1]
        self._late: list[Bucket] = []  # those that still await their update
        self._seconds_per_byte = 0.0
        # When the last backward pass began, filled each bucket and ended, and when its exchange did.
        self._marks: dict[Bucket | str, Any] = {}
        for block in map(module.get_submodule, options.blocks):  # no guard works in compiled code
            nn.Module.register_forward_pre_hook(block, lambda block, _: guards.use(block.parameters()))

    def backward(self, loss: Tensor) -> None:
        self.barrier.finish_updates()  # the pass needs the buckets back
        self._marks = {}
        self._mark("start")
        super().backward(loss)

    def _exchange(self) -> None:
        self.barrier.finish_updates()  # on a rank that had no pass
        self._mark("end")
        if self.barrier.is_crossed:
            self._send_the_rest()
        else:
            super()._exchange()
        self._mark("exchanged")

    def plan(self) -> float:
        passes = list(filter(None, all_gather_object(self._last_pass(), tuple[Backward, float] | None)))
        if not self.barrier.is_crossed:  # the rank that waited least was not waiting for another
            backward, exposed = min(passes, key=lambda found: found[1])
            self._seconds_per_byte = backward.seconds_per_byte(exposed)
        slowest: Backward = max((backward for backward, _ in passes), key=lambda backward: backward.seconds)
        self.order = [self.buckets[n] for n, _ in slowest.schedule(self._seconds_per_byte)]
        self._by_need = [self.buckets[n] for n in slowest.by_need()]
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
            self._drop_unused_in(bucket)
        with self.barrier.listener.updating({self._names[p]: p.grad for p in bucket.parameters}):
            with restricted(self.optimizer, bucket.parameters):
                self.optimizer.step()
            for parameter in bucket.parameters:
                parameter.grad = None

    def _on_full(self, bucket: Bucket) -> None:
        self._mark(bucket)

    def _mark(self, moment: Bucket | str) -> None:
        self._marks[moment] = self._device.mark()

    def _last_pass(self) -> tuple[Backward, float] | None:
        """Return the last backward pass's timing and how long the exchange outlasted it, if there was one."""
        marks, self._marks = self._marks, {}
        if "start" not in marks:
            return None
        times = dict(zip(marks, self._device.seconds(list(marks.values())), strict=True))
        start, end = times["start"], times["end"]
        ready = [times.get(bucket, end) - start for bucket in self.buckets]
        chunks = [bucket.chunk_bytes for bucket in self.buckets]
        return Backward(chunks, ready, end - start), times["exchanged"] - end


def crossable(connect: Connect) -> Callable[..., Engine]:
    """Return what makes a bucketed engine: one that can cross, if the options allow it."""

    def make(module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> Engine:
        kind = CrossingEngine if options.cross_barrier else BucketedEngine
        return kind(connect, module, make_optimizer, options)

    return make
