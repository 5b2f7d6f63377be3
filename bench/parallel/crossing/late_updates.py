"""Puts off the work on each bucket until something needs its result.

In a step that crosses the barrier, the backward pass ends when the exchange has only been started. What the
loop then does to a gradient is noted for its bucket, in order: clipping, the optimizer's update, `zero_grad`.
The bucket is settled when a guard stops a reader, usually the next forward pass: it is received, and what was
noted is done.

Settling never communicates, since an exchange that has been started finishes by itself. So the ranks need not
agree on when they settle, and one of them may log, test or save while the others go on.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.barrier import Barrier
from bench.parallel.bucketed import Bucket, BucketedExchange
from bench.parallel.crossing import guards
from bench.parallel.crossing.aside import run_aside
from bench.parallel.crossing.norms import SlicedNorms
from bench.parallel.crossing.planning import Planner
from bench.parallel.crossing.promises import Promise
from bench.parallel.engine import EngineConfig
from bench.parallel.transport import SlicedTransport
from bench.probe.private.optimizers import clips_or_clears, silent_copy, step_unannounced
from bench.system.tensors import mapped


class LateUpdates:
    """It is the `Crossing` of its barrier, the keeper of the guarded gradients, and their `Promiser`."""

    def __init__(self, module: nn.Module, exchange: BucketedExchange, options: EngineConfig) -> None:
        self.barrier = Barrier(self, options.always_cross)
        self.planner = Planner(exchange, options.device)
        self.norms: SlicedNorms | None = None
        if isinstance(exchange.transport, SlicedTransport):
            self.norms = SlicedNorms(exchange.transport, exchange.express)
        self.owners = guards.owners_in(module)
        self.waits: Counter[str] = Counter()  # why steps waited before their next forward pass, by how often
        self._exchange = exchange
        self._seals = not options.is_supervised  # our own loop replays its steps, which shows a stale read
        self._names: Mapping[Tensor, str] = {p: name for name, p in module.named_parameters()}
        self._stream: torch.cuda.Stream | None = None  # the one in which the loop makes its updates
        # The buckets that are not settled, each with what has been noted for it.
        self._due: dict[Bucket, list[Callable[[], object]]] = {}
        # Of their parameters: those whose gradients are to be changed, and those that are to lose them.
        self._changed: set[Tensor] = set()
        self._dropped: set[Tensor] = set()
        self._stepped: list[Optimizer] = []  # whose updates are among what is noted
        self._clippable: set[Tensor] = set()  # the parameters whose norms come from `norms`, until their step
        self.clips_by_slices = False  # a norm has come from `norms`
        self._has_waited = True  # in this step, or else its next forward pass has begun
        run_aside(lambda: None)  # which starts its thread, as Python no longer would once it is exiting

    @property
    def has_updates_due(self) -> bool:
        return bool(self._stepped and self._due)

    def plan(self) -> float:
        return self.planner.plan(not self.barrier.is_crossed, self.clips_by_slices)

    def after_sending(self, obstacle: str | None) -> None:
        """End a backward pass that has started the whole exchange. It waits unless the step can cross."""
        buckets = self._exchange.buckets
        parameters = self._exchange.bucket_of.keys()
        if not buckets:  # all gradients are sparse
            return
        if self.norms:
            self.norms.add(buckets)
            self.norms.forget()
            if self.planner.in_two_legs:
                self.norms.share(buckets)
            self._clippable = set(parameters)
            guards.guard_gradients(parameters, self)
        if self.barrier.is_crossed and obstacle:
            self.waits[obstacle] += 1
        if self.barrier.is_crossed and not obstacle:
            device = buckets[0].flat.device
            self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
            self._due = {bucket: [] for bucket in reversed(buckets)}  # in the order of a forward pass
            self._has_waited = False
            guards.guard_gradients(parameters, self)
            held = [parameter for bucket in buckets for parameter in bucket.held]
            self.settle(held, "the loop keeps the gradient of {name} from one step to the next")
        else:
            self._exchange.receive_all()

    def before_forward(self) -> None:
        """Note that from now on a wait is the forward pass's own, which crossing is meant to have."""
        self._has_waited = True

    def unsettled(self) -> list[Tensor]:
        return [parameter for bucket in self._due for parameter in bucket.parameters]

    def settle(self, parameters: Iterable[Tensor], reason: str) -> None:
        """Wait for these parameters' buckets, and do what was noted. `reason` may have a `{name}`."""
        for parameter in parameters:
            bucket = self._exchange.bucket_of.get(parameter)
            if bucket in self._due:
                if not self._has_waited:
                    self._has_waited = True
                    self.waits[reason.replace("{name}", self._names[parameter])] += 1
                run_aside(partial(self._settle, bucket), self._stream)

    def finish(self, reason: str) -> None:
        """Settle all buckets."""
        self.settle([bucket.parameters[0] for bucket in self._due], reason)
        while self._stepped:
            guards.release_state(self._stepped.pop())

    def make_late_updates(self) -> None:
        self.finish("the loop makes another backward pass before the next forward pass")

    def catch_up(self) -> None:
        """Settle all buckets, and tell the barrier's listener if that completes an update."""
        self.barrier.finish_updates()
        self.make_late_updates()

    def release(self) -> None:
        """Settle all buckets, and leave the parameters plain. A norm is then torch's own."""
        self.catch_up()
        self._stop_clipping(list(self._clippable))

    def defer_step(self, optimizer: Optimizer) -> Optimizer:
        """Note the updates of the unsettled parameters, and return an optimizer of all the others."""
        if optimizer in self._stepped:
            self.finish("the loop steps an optimizer twice")
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._stop_clipping(held)
        homes = {p: self._exchange.bucket_of[p] for p in held if self._is_due(p)}
        if not homes:
            return optimizer
        # A scheduler changes the settings next, so they are copied.
        groups: dict[Bucket | None, list[dict[str, Any]]] = {bucket: [] for bucket in (None, *homes.values())}
        for group in optimizer.param_groups:
            settings = mapped(torch.clone, {key: value for key, value in group.items() if key != "params"})
            for of_bucket in groups.values():
                of_bucket.append(settings | {"params": []})
            for parameter in group["params"]:
                groups[homes.get(parameter)][-1]["params"].append(parameter)
        for bucket in dict.fromkeys(homes.values()):
            self._due[bucket].append(partial(step_unannounced, silent_copy(optimizer, groups[bucket])))
        self._follow_the_loop()
        at_once = silent_copy(optimizer, groups[None])
        self._changed.update(homes)  # an optimizer may write to a gradient
        guards.guard(homes, self._before_use, self.owners)
        if self._seals:
            guards.seal(homes)
        guards.guard_state(optimizer, partial(self.finish, "the loop reads the optimizer's state"))
        self._stepped.append(optimizer)
        self.barrier.has_late_updates = True
        return at_once

    def get_gradient(self, parameter: Tensor, caller: FrameType) -> Tensor | None:
        if parameter in self._dropped:
            return None
        if not clips_or_clears(caller):
            return self.real_gradient(parameter)
        if self._is_due(parameter):
            is_present = self._exchange.is_used(parameter)
        else:
            is_present = guards.gradient_of(parameter) is not None
        return Promise.of(parameter, self) if is_present else None

    def set_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is None and self._is_due(parameter):
            self._dropped.add(parameter)
            self._note(parameter, partial(guards.give_gradient, parameter, None))
        else:
            self.settle([parameter], "the loop replaces the gradient of {name}")
            guards.give_gradient(parameter, gradient)

    def real_gradient(self, parameter: Tensor) -> Tensor | None:
        self.settle([parameter], "the loop reads the gradient of {name}, as a log or a scaler does")
        return guards.gradient_of(parameter)

    def change_gradient(self, parameter: Tensor, change: Callable[[Tensor], object]) -> None:
        def apply() -> None:
            gradient = guards.gradient_of(parameter)
            assert gradient is not None, "there is no promise of a gradient that is None"
            change(gradient)

        if self._is_due(parameter):
            self._note(parameter, apply)
        else:
            apply()

    def norm_of(self, parameter: Tensor) -> Tensor:
        norms = self.norms if parameter in self._clippable else None
        self.clips_by_slices |= norms is not None
        if norms and self._is_due(parameter) and parameter not in self._changed and norms.are_shared:
            return norms.as_sent(parameter)
        if self.norms:
            self.settle([parameter], "the loop clips otherwise than in its first steps, or twice")
        else:
            self.settle([parameter], "clipping needs the whole gradient, unless bucketed sums in rank order")
        gradient = guards.gradient_of(parameter)
        assert gradient is not None, "there is no promise of a gradient that is None"
        return norms.as_it_is(parameter, gradient) if norms else torch.linalg.vector_norm(gradient)

    def _is_due(self, parameter: Tensor) -> bool:
        return self._exchange.bucket_of.get(parameter) in self._due

    def _note(self, parameter: Tensor, work: Callable[[], object]) -> None:
        self._follow_the_loop()
        self._changed.add(parameter)
        self._due[self._exchange.bucket_of[parameter]].append(work)

    def _follow_the_loop(self) -> None:
        """Have late work wait for the loop's present stream, in which a factor or a rate may be computed."""
        if self._stream:
            present = torch.cuda.current_stream(self._stream.device)
            if present != self._stream:
                self._stream.wait_stream(present)

    def _stop_clipping(self, parameters: Collection[Tensor]) -> None:
        self._clippable.difference_update(parameters)
        guards.release_gradients(p for p in parameters if p in self._names and not self._is_due(p))

    def _before_use(self, parameter: Tensor) -> None:
        self.settle([parameter], "the loop reads {name} before the next forward pass")

    def _settle(self, bucket: Bucket) -> None:
        noted = self._due.get(bucket)
        if noted is None:  # another thread has been quicker
            return
        listener = self.barrier.listener
        guards.unseal(bucket.parameters)
        if bucket.is_sent:
            with listener.waiting():
                self._exchange.receive(bucket)
        with listener.updating({self._names[p]: p.grad for p in bucket.parameters}):
            for work in _taken_from(noted):
                work()
        del self._due[bucket]
        self._changed.difference_update(bucket.parameters)
        self._dropped.difference_update(bucket.parameters)
        guards.release(bucket.parameters)
        guards.release_gradients(p for p in bucket.parameters if p not in self._clippable)


def _taken_from(noted: list[Callable[[], object]]) -> Iterator[Callable[[], object]]:
    """Yield and remove each piece of work, so that after an error none is done twice."""
    while noted:
        yield noted.pop(0)
