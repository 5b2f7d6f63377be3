"""The listener of one block of `bench.watch`, and the guard through which all of its work runs.

It hears of every optimizer's step, and on most steps only counts. After a step it decides whether the next
one is due. If so, a `ScriptProbe` listens to that step's passes, and the verifier gets its evidence before
the update and the weights after it.
"""

import os
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import disable as uncompiled
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from bench.errors import format_error
from bench.probe.hooks import BackwardPass, Hook, Listener, Unwatchable, is_accumulating, listening, patched
from bench.probe.models import Model, Models, parameter_places, unwrapped_optimizer
from bench.probe.private import fsdp
from bench.probe.private.optimizers import is_zero_redundancy, takes_step_hooks
from bench.records import Verdict
from bench.system.console import print_stderr
from bench.verify.evidence import WatchEvidence
from bench.verify.ledger import Doubt, Ledger, Note, Stage
from bench.verify.watch.meeting import DESTROYED, Meeting
from bench.verify.watch.probe import ScriptProbe
from bench.verify.watch.trainee import Trainee, require_common_update
from bench.verify.watch.verifier import Findings, ScriptVerifier
from bench.verify.watch.watched import Watched, not_checked, said

_MOST_OPTIMIZERS = 32
_ALONE = "There is one rank, or init_process_group was not called in this process."
_NO_FINAL_WEIGHTS = (
    "The process group was destroyed inside the block, so the final weights were not compared."
)


@dataclass(frozen=True)
class WatchSettings:
    """The arguments of `watch`, once they have been checked."""

    model: nn.Module | None
    optimizer: Optimizer | None
    every: int
    compressed_to: torch.dtype | None
    timeout: float


@dataclass(eq=False)
class _Followed:
    """What is known of one optimizer. It holds that, and its models, only while they are in use."""

    last_seen: int  # how many steps all optimizers had taken at its last
    patience: int = 32  # the steps that the others may take before it counts as no longer used
    steps: int = 0
    verifier: ScriptVerifier | None = None  # from its first step among several ranks
    trainee: Trainee | None = None
    is_owed_a_check: bool = False
    # During a checked step:
    probe: ScriptProbe | None = None
    weights: WatchEvidence | None = None  # from the call of `step` until the first update
    hooks: ExitStack = field(default_factory=ExitStack)

    def is_due(self, every: int) -> bool:
        """Return whether the next step is to be checked."""
        if not self.verifier:
            return False
        is_planned = self.steps.bit_count() == 1 or not self.steps % every
        return is_planned or self.is_owed_a_check or self.verifier.needs_next_step

    def end_check(self) -> ScriptProbe | None:
        """Take the probe's hooks off, and return it if there was one."""
        probe, self.probe = self.probe, None
        with suppress(Exception):
            self.hooks.close()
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

    def __init__(self, settings: WatchSettings, ledger: Ledger) -> None:
        self.result = Watched()
        self.has_begun = False
        self._settings = settings
        self._ledger = ledger
        self._findings = Findings(ledger)
        self._is_on = True
        self._is_stepping = False
        self._rank = 0
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._meeting: Meeting | None = None
        self._followed: list[_Followed] = []  # it outlives its optimizer
        self._by_optimizer = WeakIdKeyDictionary()
        self._verified: list[_Followed] = []  # in the order of their first steps, which all ranks share
        self._until_the_end = ExitStack()
        self._until_a_step = ExitStack()

    def guarded(self, action: Hook) -> Hook:
        """Wrap an action, so that no error in it reaches the training or keeps the other ranks waiting."""

        def run(*args: Any) -> Any:
            if not self._is_on or os.getpid() != self._process:  # a loader's worker inherits the hooks
                return None
            try:
                outcome = action(*args)
            except Unwatchable as reason:
                self._end(str(reason))
            except Exception as error:
                self._end(f"watch itself failed on rank {self._rank}, with {format_error(error)}")
            else:
                self._update_result()
                if self._is_on and self.result.finding:
                    self._stop()
                    self._print(said(self.result.finding))
                return outcome
            return None

        hook: Hook = uncompiled(run)
        return hook

    # The block's life.

    def start(self) -> None:
        """Put the hooks in place, as the block is entered."""
        is_joined = self._join() is not None
        given = self._settings.optimizer
        if given is not None and not takes_step_hooks(given):
            raise Unwatchable(f"{type(given).__name__} takes no step hooks.")
        self._until_the_end.enter_context(listening(self))
        if not is_joined:  # a block that makes the process group is likely to destroy it too
            self._until_the_end.enter_context(patched(dist, "destroy_process_group", self._destroy))
        if is_joined and given is not None:
            self.begin()
        else:
            self._until_a_step.enter_context(listening(_FirstPass(self), self.guarded))

    def begin(self) -> None:
        """Check the next step of every optimizer that there is, once there are other ranks."""
        if self.has_begun or not self._join():
            return
        self.has_begun = True
        given = self._settings.optimizer
        models = Models.existing() if given is None else None
        for optimizer in _outermost_optimizers(models) if models else [given]:
            followed = self._follow(optimizer)
            if followed:
                with suppress(Exception):  # it may never step. If it does, this is tried again
                    if not self._begin_check(followed, self._trainee(optimizer, models)).named:
                        followed.end_check()

    def conclude(self) -> None:
        """Compare the final weights and give the verdict, as the block is left without an error."""
        if self._is_stepping:
            raise Unwatchable("an optimizer step did not return.")
        meeting = self._join()
        if not meeting:
            self._ledger.add(Note(_ALONE))
            self._stop()
            return
        if meeting.world_exists:
            meeting.all_gather(f"end of {len(self._verified)}", None, None)
        else:
            reason = meeting.end(_NO_FINAL_WEIGHTS)
            if reason != _NO_FINAL_WEIGHTS:
                raise Unwatchable(reason)
            self._ledger.add(Note(_NO_FINAL_WEIGHTS))
        for followed in self._verified:
            assert followed.verifier
            trainee = followed.trainee if meeting.world_exists else None
            followed.verifier.conclude(trainee.weights(followed.steps) if trainee else None)
        self.result.verdict = self._findings.verdict()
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
        self.result.not_checked = not_checked(self.result, list(self._findings.gaps))
        self._print(str(self.result))

    def _join(self) -> Meeting | None:
        """Return the meeting, which is opened as soon as there are other ranks. It waits for none of them."""
        if not (self._meeting or is_alone()):
            self._rank = dist.get_rank()
            self._meeting = Meeting(self._settings.timeout, self._until_the_end)
        return self._meeting

    def _destroy(self, original: Hook, group: Any = None) -> None:
        if self._verified and group in (None, dist.group.WORLD):
            self.guarded(self.conclude)()
        original(group)

    # The optimizers.

    def follows(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._by_optimizer:
            if self._settings.optimizer is None and len(self._followed) == _MOST_OPTIMIZERS:
                self.guarded(_refuse_more_optimizers)()
            with suppress(Exception):
                self._follow(unwrapped_optimizer(optimizer))
        return optimizer in self._by_optimizer

    def _follow(self, optimizer: Any) -> _Followed | None:
        """Return what is known of an optimizer, or None if it is not to be watched."""
        if optimizer not in self._by_optimizer:
            if len(self._followed) == _MOST_OPTIMIZERS or not self._is_meant(optimizer):
                return None
            self._followed.append(_Followed(last_seen=self.result.steps))
            self._by_optimizer[optimizer] = self._followed[-1]
        followed: _Followed = self._by_optimizer[optimizer]
        return followed

    def _is_meant(self, optimizer: Optimizer) -> bool:
        model, given = self._settings.model, self._settings.optimizer
        if given is not None:
            return optimizer is given
        return model is None or not parameter_places(optimizer).keys().isdisjoint(map(id, model.parameters()))

    def _trainee(self, optimizer: Any, models: Models | None = None) -> Trainee:
        model = self._settings.model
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

    def before_update(self, optimizer: Optimizer) -> None:
        followed = self._by_optimizer[optimizer]
        if followed.probe and followed.verifier:
            self.guarded(self._check_update)(followed, optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._is_stepping = False
        followed = self._by_optimizer[optimizer]
        probe = followed.end_check()
        if probe and followed.verifier:
            self.guarded(lambda: followed.verifier.after_update(probe.trainee.weights(followed.steps)))()
        followed.steps += 1
        followed.patience = max(followed.patience, 2 * (self.result.steps - followed.last_seen))
        self.result.steps = followed.last_seen = self.result.steps + 1
        if self.result.verdict in (Verdict.CONSISTENT, Verdict.APPROXIMATE):  # `_destroy` gave it too early
            self.result.verdict = Verdict.UNCHECKED
            self.result.notes.append(f"Watching ended: {DESTROYED}")
        with suppress(Exception):
            self._until_a_step.close()
        for other in self._followed:
            if not self._is_on or self.result.steps - other.last_seen == other.patience:
                other.release()
        if self._is_on and followed.is_due(self._settings.every):
            self.guarded(lambda: self._begin_check(followed, followed.trainee or self._trainee(optimizer)))()

    def _first_step(self, followed: _Followed, optimizer: Optimizer) -> None:
        meeting = self._join()
        if not meeting:
            return
        is_elsewhere = self._settings.optimizer is None and threading.get_ident() != self._thread
        if is_elsewhere or is_accumulating():  # waiting there could hold up the exchange
            raise Unwatchable("an optimizer steps inside a backward pass, or on another thread.")
        if not followed.probe:
            self.begin()
            probe = followed.probe or self._begin_check(followed, self._trainee(optimizer))
            probe.is_late = True
        followed.verifier = ScriptVerifier(meeting, self._findings, self._settings.compressed_to)
        self._verified.append(followed)

    def _begin_check(self, followed: _Followed, trainee: Trainee) -> ScriptProbe:
        probe = ScriptProbe(trainee, self.guarded, followed.hooks)
        probe.attach()
        followed.trainee = trainee
        followed.probe = probe
        followed.is_owed_a_check = False
        return probe

    @torch.no_grad()
    def _check_update(self, followed: _Followed, optimizer: Optimizer) -> None:
        assert followed.probe
        assert followed.verifier
        weights, followed.weights = followed.weights, None
        if weights:
            is_partitioned = bool(weights.spans) or is_zero_redundancy(optimizer)
            followed.verifier.before_update(*followed.probe.evidence(weights), is_partitioned)
        else:  # L-BFGS calls its closure again for other weights
            followed.verifier.note_gap("all calls of a step's closure but the first")

    # The result.

    def _end(self, reason: str) -> None:
        """End the watching on all ranks."""
        with suppress(Exception):
            reason = self._meeting.end(reason) if self._meeting else reason
            self._findings.abandon()
        self._ledger.add(Doubt(f"Watching ended: {reason}", waives=tuple(Stage)))
        self._update_result()
        self._stop()

    def _stop(self) -> None:
        # The hooks stay until the step ends, since torch may be going through them now.
        self._is_on = False
        if self._meeting:
            self._meeting.leave()

    def _update_result(self) -> None:
        self.result.finding = self._ledger.finding
        self.result.notes = self._ledger.notes()
        self.result.steps_checked = self._findings.steps_checked
        if self.result.finding:
            self.result.verdict = Verdict.DIFFERENT

    def _print(self, text: str) -> None:
        with suppress(OSError, ValueError):  # standard error may be closed
            if not self._rank:
                print_stderr(text)


def is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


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
