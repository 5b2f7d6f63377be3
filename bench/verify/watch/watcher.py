"""The listener of one block of `bench.watch`, and the guard through which all of its work runs.

It hears of every optimizer's step, and on most steps only counts. After a step it decides whether the next
one is due. If so, a `ScriptProbe` listens to that step's passes, and the verifier gets its evidence before
the update and the weights after it.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import disable as uncompiled
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from bench.errors import format_error
from bench.probe.hooks import BackwardPass, Hook, Listener, Unwatchable, is_accumulating, listening
from bench.probe.models import Model, Models, parameters_of, unwrapped_optimizer
from bench.probe.parallelized import strategies
from bench.probe.private import fsdp
from bench.probe.private.optimizers import is_zero_redundancy, takes_step_hooks
from bench.records import Verdict
from bench.system.console import print_stderr
from bench.system.patching import patched
from bench.verify.evidence import WatchEvidence
from bench.verify.ledger import Doubt, Note, Stage
from bench.verify.watch.meeting import DESTROYED, Meeting
from bench.verify.watch.probe import ScriptProbe
from bench.verify.watch.trainee import Trainee, require_common_update
from bench.verify.watch.verifier import Findings, ScriptVerifier, said

_MOST_OPTIMIZERS = 32
_TRIES_AT_FIRST = 2  # further steps, if an optimizer's first could not be checked
_ALONE = "There is one rank, or init_process_group was not called in this process."
_NO_FINAL_WEIGHTS = (
    "The process group was destroyed inside the block, so the final weights were not compared."
)


@dataclass(eq=False)
class _Followed:
    """What is known of one optimizer. It holds that, and its models, only while they are in use."""

    last_seen: int  # how many steps all optimizers had taken at its last
    patience: int  # the steps that the others may take before it counts as no longer used
    steps: int = 0
    verifier: ScriptVerifier | None = None  # from its first step among several ranks
    trainee: Trainee | None = None
    is_owed_a_check: bool = False
    # During a checked step:
    probe: ScriptProbe | None = None
    weights: WatchEvidence | None = None  # from the call of `step` until the first update

    def end_check(self) -> ScriptProbe | None:
        """Take the probe's hooks off, and return it if there was one."""
        probe, self.probe = self.probe, None
        if probe:
            with suppress(Exception):
                probe.hooks.close()
        return probe

    def release(self) -> None:
        """Let an optimizer that is no longer used cost no time, nor keep its model in memory."""
        self.is_owed_a_check |= self.end_check() is not None
        self.trainee = None


class _FirstPass(Listener):
    """Tells the watcher when training begins, since only then are the models and optimizers all there."""

    def __init__(self, watcher: "Watcher") -> None:
        self._watcher = watcher

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_awaited = torch.is_grad_enabled() and not self._watcher.has_begun
        if is_awaited and any(parameter.requires_grad for parameter in module.parameters()):
            self._watcher.begin()

    def before_backward(self, backward: BackwardPass) -> None:
        self._watcher.begin()


class Watcher(Listener):
    """Follows the optimizers of one block. It goes on counting their steps after watching has ended."""

    patience = 32  # with a new optimizer

    def __init__(
        self,
        findings: Findings,
        model: nn.Module | None,
        given: Optimizer | None,
        is_planned: Callable[[int], bool],
        timeout: float,
    ) -> None:
        """If the script has named a `model`, or has `given` an optimizer, it follows no others.

        It checks each optimizer's first step, those that `is_planned` names, and any that a suspicion needs.
        """
        self.has_begun = False
        self._findings = findings
        self._model, self._given = model, given
        self._is_planned, self._timeout = is_planned, timeout
        self._is_on = True
        self._is_stepping = False
        self._rank = 0
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._meeting: Meeting | None = None
        self._followed: list[_Followed] = []  # it outlives its optimizer
        self._by_optimizer = WeakIdKeyDictionary()
        self._verified: dict[ScriptVerifier, _Followed] = {}
        self._until_the_end = ExitStack()
        self._until_a_step = ExitStack()

    @property
    def is_checking(self) -> bool:
        """Whether the step that is under way is checked."""
        return any(followed.probe for followed in self._followed)

    def connecting(self) -> AbstractContextManager[object]:
        """Return the context in which the watcher's own process group is made."""
        return nullcontext()

    def guarded(self, action: Hook) -> Hook:
        """Wrap an action, so that no error in it reaches the training or keeps the other ranks waiting."""

        def run(*args: Any) -> Any:
            if not self._is_on or os.getpid() != self._process:  # a loader's worker inherits the hooks
                return None
            outcome = None
            try:
                outcome = action(*args)
            except Unwatchable as reason:
                self._end(str(reason))
            except Exception as error:
                self._end(f"watch itself failed on rank {self._rank}, with {format_error(error)}")
            self._findings.update()
            if self._is_on and self._findings.result.finding:
                self._stop()
                self.say(said(self._findings.result.finding))
            return outcome

        return cast(Hook, uncompiled(run))

    # The block's life.

    def start(self) -> None:
        """Put the hooks in place, as the block is entered."""
        is_joined = self._join() is not None
        if self._given is not None and not takes_step_hooks(self._given):
            raise Unwatchable(f"{type(self._given).__name__} takes no step hooks.")
        self._until_the_end.enter_context(listening(self))
        if not is_joined:  # a block that makes the process group is likely to destroy it too
            self._until_the_end.enter_context(patched(dist, "destroy_process_group", self._destroy))
        if is_joined and self._given is not None:
            self.begin()
        else:
            self._until_a_step.enter_context(listening(_FirstPass(self), self.guarded))

    def begin(self) -> None:
        """Check the next step of every optimizer that there is, once there are other ranks."""
        if self.has_begun or not self._join():
            return
        self.has_begun = True
        models = Models.existing() if self._given is None else None
        for optimizer in _outermost_optimizers(models) if models else [self._given]:
            followed = self._follow(optimizer)
            if followed:
                with suppress(Exception):  # it may never step. If it does, this is tried again
                    if not self._begin_check(followed, self._trainee(optimizer, models)).named:
                        followed.end_check()

    def conclude(self) -> None:
        """Compare the final weights and give the verdict, as the block is left without an error."""
        if self._is_stepping:
            _refuse_failed_step()
        meeting = self._join()
        if not meeting:
            self._findings.ledger.add(Note(_ALONE))
            self._stop()
            return
        if meeting.world_exists:
            meeting.all_gather(f"end of {len(self._verified)}", None, None)
        else:
            reason = meeting.end(_NO_FINAL_WEIGHTS)
            if reason != _NO_FINAL_WEIGHTS:
                raise Unwatchable(reason)
            self._findings.ledger.add(Note(_NO_FINAL_WEIGHTS))
        for verifier, followed in self._verified.items():
            trainee = followed.trainee if meeting.world_exists else None
            verifier.conclude(trainee.weights(followed.steps) if trainee else None)
        self._findings.conclude()
        self._stop()

    def close(self) -> None:
        """Take all hooks off and print the result, however the block is left."""
        if self._is_on:
            with suppress(Exception):
                self._join()
            self._end(f"rank {self._rank} left the block with an exception.")
        for followed in self._followed:
            followed.release()
        for stack in (self._until_a_step, self._until_the_end):
            with suppress(Exception):
                stack.close()
        self._findings.list_what_was_not_checked()
        self.say(str(self._findings.result))

    def _join(self) -> Meeting | None:
        """Return the meeting, which is opened as soon as there are other ranks. It waits for none of them."""
        if not (self._meeting or is_alone()):
            self._rank = dist.get_rank()
            self._meeting = Meeting(self._timeout, self._until_the_end, self.connecting)
        return self._meeting

    def _destroy(self, original: Hook, group: Any = None) -> None:
        if self._verified and group in (None, dist.group.WORLD):
            self.guarded(self.conclude)()
        original(group)

    # The optimizers.

    def follows(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._by_optimizer:
            if self._given is None and len(self._followed) == _MOST_OPTIMIZERS:
                self.guarded(_refuse_more_optimizers)()
            with suppress(Exception):
                self._follow(unwrapped_optimizer(optimizer))
        return optimizer in self._by_optimizer

    def _follow(self, optimizer: Any) -> _Followed | None:
        """Return what is known of an optimizer, or None if it is not to be watched."""
        if optimizer not in self._by_optimizer:
            if len(self._followed) == _MOST_OPTIMIZERS or not self._is_meant(optimizer):
                return None
            self._followed.append(_Followed(self._findings.result.steps, self.patience))
            self._by_optimizer[optimizer] = self._followed[-1]
        return cast(_Followed, self._by_optimizer[optimizer])

    def _is_meant(self, optimizer: Optimizer) -> bool:
        if self._given is not None:
            return optimizer is self._given
        return self._model is None or not set(parameters_of(optimizer)).isdisjoint(self._model.parameters())

    def _trainee(self, optimizer: Any, models: Models | None = None) -> Trainee:
        model = self._model
        if model is not None and not fsdp.is_managed(model):
            return Trainee(optimizer, [Model("", model)])
        models = models or Models.existing()
        if model is not None:  # its shards may be in a wrapper around it
            return Trainee(optimizer, [Model("", models.model_of(model).outermost)])
        for outer in models.optimizers():
            if _inner_optimizer(outer) is optimizer:
                require_common_update(outer)
        return Trainee(optimizer, models.trained_by(optimizer))

    # Their steps.

    def before_step(self, optimizer: Optimizer) -> None:
        self._is_stepping = True
        followed = self._by_optimizer[optimizer]
        if not followed.verifier:
            self.guarded(self._first_step)(followed, optimizer)
        if followed.probe and followed.verifier:
            followed.weights = self.guarded(followed.probe.trainee.weights)(followed.steps)

    def on_step_failed(self) -> None:
        self.guarded(_refuse_failed_step)()

    def before_update(self, optimizer: Optimizer) -> None:
        followed = self._by_optimizer[optimizer]
        if followed.probe and followed.verifier:
            weights, followed.weights = followed.weights, None
            self.guarded(_check_update)(followed.verifier, followed.probe, weights)

    def after_step(self, optimizer: Optimizer) -> None:
        self._is_stepping = False
        followed, result = self._by_optimizer[optimizer], self._findings.result
        probe, verifier = followed.end_check(), followed.verifier
        if probe and verifier:
            self.guarded(lambda: verifier.after_update(probe.trainee.weights(followed.steps)))()
        followed.steps += 1
        followed.patience = max(followed.patience, 2 * (result.steps - followed.last_seen))
        result.steps = followed.last_seen = result.steps + 1
        if result.verdict in (Verdict.CONSISTENT, Verdict.APPROXIMATE):  # `_destroy` gave it too early
            result.verdict = Verdict.UNCHECKED
            result.notes.append(f"Watching ended: {DESTROYED}")
        with suppress(Exception):
            self._until_a_step.close()
        for other in self._followed:
            if not self._is_on or result.steps - other.last_seen == other.patience:
                other.release()
        is_overdue = followed.steps <= _TRIES_AT_FIRST and bool(verifier and not verifier.steps_checked)
        is_planned = self._is_planned(followed.steps) or is_overdue
        if self._is_on and verifier and (is_planned or followed.is_owed_a_check or verifier.needs_next_step):
            self.guarded(lambda: self._begin_check(followed, followed.trainee or self._trainee(optimizer)))()

    def _begin_check(self, followed: _Followed, trainee: Trainee) -> ScriptProbe:
        followed.probe = ScriptProbe(trainee, self.guarded)
        followed.trainee = trainee
        followed.is_owed_a_check = False
        return followed.probe

    def _first_step(self, followed: _Followed, optimizer: Optimizer) -> None:
        meeting = self._join()
        if not meeting:
            return
        is_elsewhere = self._given is None and threading.get_ident() != self._thread
        if is_elsewhere or is_accumulating():  # waiting there could hold up the exchange
            raise Unwatchable("an optimizer steps inside a backward pass, or on another thread.")
        if not followed.probe:
            self.begin()
            probe = followed.probe or self._begin_check(followed, self._trainee(optimizer))
            probe.is_late = True
        followed.verifier = ScriptVerifier(meeting, self._findings, strategies(parameters_of(optimizer)))
        self._verified[followed.verifier] = followed

    # The end.

    def _end(self, reason: str) -> None:
        """End the watching on all ranks."""
        with suppress(Exception):
            reason = self._meeting.end(reason) if self._meeting else reason
            for verifier in self._verified:
                verifier.abandon()
        self._findings.ledger.add(Doubt(f"Watching ended: {reason}", waives=tuple(Stage)))
        self._findings.update()
        self._stop()

    def _stop(self) -> None:
        # The hooks stay until the step ends, since torch may be going through them now.
        self._is_on = False
        if self._meeting:
            self._meeting.leave()

    def say(self, text: str) -> None:
        with suppress(OSError, ValueError):  # standard error may be closed
            if not self._rank:
                print_stderr(text)


def is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


@torch.no_grad()
def _check_update(verifier: ScriptVerifier, probe: ScriptProbe, weights: WatchEvidence | None) -> None:
    if weights:
        is_partitioned = bool(weights.spans) or is_zero_redundancy(probe.trainee.optimizer)
        verifier.before_update(probe.evidence(weights), probe.gradients, is_partitioned)
    else:  # L-BFGS calls its closure again for other weights
        verifier.note_gap("all calls of a step's closure but the first")


def _refuse_failed_step() -> None:
    raise Unwatchable("an optimizer step did not return.")


def _refuse_more_optimizers() -> None:
    raise Unwatchable(f"there are more than {_MOST_OPTIMIZERS} optimizers. Pass the one to watch.")


def _inner_optimizer(optimizer: Optimizer) -> object:
    """Return the one that works inside one of torch's distributed optimizers, or else None."""
    return vars(optimizer).get("optim")


def _outermost_optimizers(models: Models) -> list[Optimizer]:
    """Return the optimizers whose steps will be heard of."""
    inner = {id(_inner_optimizer(optimizer)) for optimizer in models.optimizers()}
    hookable = filter(takes_step_hooks, models.optimizers())
    return [found for found in hookable if id(found) not in inner and unwrapped_optimizer(found) is found]
