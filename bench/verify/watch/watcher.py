"""The hooks of one block of `bench.watch`, and the guard through which each of them runs."""

import os
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import disable as uncompiled
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from bench.errors import format_error
from bench.records import Verdict
from bench.system.progress import print_stderr
from bench.verify.ledger import Ledger
from bench.verify.observations import Doubt, Note, Stage
from bench.verify.twin.models import Model
from bench.verify.watch.backward import PASSES
from bench.verify.watch.discovery import LivingModels
from bench.verify.watch.follower import Follower
from bench.verify.watch.forward import listening_to_calls
from bench.verify.watch.probe import Hook
from bench.verify.watch.rendezvous import DESTROYED, Rendezvous, Unwatchable
from bench.verify.watch.replica import Replica
from bench.verify.watch.unwrap import held_by, unwrapped_optimizer
from bench.verify.watch.verifier import Findings, ScriptVerifier
from bench.verify.watch.watched import Watched, not_checked, said

_MOST_OPTIMIZERS = 32
_ALONE = "There is one rank, or init_process_group was not called in this process."
_NO_FINAL_WEIGHTS = (
    "The process group was destroyed inside the block, so the final weights were not compared."
)


@dataclass(frozen=True)
class Settings:
    model: nn.Module | None
    optimizer: Optimizer | None
    every: int
    compressed_to: torch.dtype | None
    timeout: float


def is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


class Watcher:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.result, self._settings, self._ledger = Watched(), settings, ledger
        self._findings = Findings(ledger)
        self._rank, self._process, self._thread = 0, os.getpid(), threading.get_ident()
        self._rendezvous: Rendezvous | None = None
        self._followers: list[Follower] = []
        self._followed = WeakIdKeyDictionary()  # by optimizer
        self._verified: list[Follower] = []  # in the order of their first steps, which all ranks share
        self._block, self._waiting = ExitStack(), ExitStack()  # undone at the end, and after the first step
        self._is_on, self._has_begun = True, False
        self._depth = 0  # an optimizer's step may call its parent class's, or another optimizer's

    def guarded(self, action: Hook) -> Hook:
        """Nothing that goes wrong in a check may reach the training, or keep the other ranks waiting."""

        def run(*arguments: Any) -> Any:
            if not self._is_on or os.getpid() != self._process:  # a loader's worker inherits the hooks
                return None
            try:
                outcome = action(*arguments)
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

    def start(self) -> None:
        is_joined, optimizer = self._join(), self._settings.optimizer
        if optimizer is None:
            self._block.enter_context(register_optimizer_step_pre_hook(uncompiled(self._discover)))
        elif not hasattr(optimizer, "_optimizer_step_pre_hooks"):
            raise Unwatchable(f"{type(optimizer).__name__} takes no step hooks.")
        else:
            self._follow(optimizer)
        if not is_joined:  # a block that makes the process group is likely to destroy it too
            destroy = partial(self._destroy, dist.destroy_process_group)
            self._block.enter_context(mock.patch.object(dist, "destroy_process_group", destroy))
        if is_joined and optimizer is not None:
            self._begin()
            return
        self._waiting.enter_context(listening_to_calls(self.guarded(self._begin_at_forward)))
        self._waiting.enter_context(PASSES.listening(self.guarded(lambda *_: self._begin())))

    def conclude(self) -> None:
        if self._depth:
            raise Unwatchable("an optimizer step did not return.")
        if not (rendezvous := self._join()):
            self._ledger.add(Note(_ALONE))
            self._stop()
            return
        if rendezvous.world_exists:
            rendezvous.all_gather(f"end of {len(self._verified)}", None, None)
        elif (reason := rendezvous.end(_NO_FINAL_WEIGHTS)) == _NO_FINAL_WEIGHTS:
            self._ledger.add(Note(_NO_FINAL_WEIGHTS))
        else:
            raise Unwatchable(reason)
        for follower in self._verified:
            assert follower.verifier
            replica = follower.replica if rendezvous.world_exists else None
            follower.verifier.conclude(replica.weights(follower.steps) if replica else None)
        self.result.verdict = self._findings.verdict()
        self._stop()

    def close(self) -> None:
        if self._is_on:
            with suppress(Exception):
                self._join()
            self._end(f"rank {self._rank} left the block with an exception.")
        for follower in self._followers:
            follower.release()
        for stack in (self._waiting, self._block):
            with suppress(Exception):
                stack.close()
        self.result.not_checked = not_checked(self.result, list(self._findings.gaps))
        self._print(str(self.result))

    def _destroy(self, original: Hook, group: Any = None) -> None:
        if self._is_on and self._verified and group in (None, dist.group.WORLD):
            self.guarded(self.conclude)()
        original(group)

    def _join(self) -> Rendezvous | None:
        """As soon as there are other ranks. It waits for none of them."""
        if not (self._rendezvous or is_alone()):
            self._rank = dist.get_rank()
            self._rendezvous = Rendezvous(self._settings.timeout, self._block)
        return self._rendezvous

    def _begin_at_forward(self, module: nn.Module) -> None:
        if self._has_begun or not torch.is_grad_enabled():
            return
        if any(parameter.requires_grad for parameter in module.parameters()):
            self._begin()

    def _begin(self) -> None:
        """When training begins, check the next step of every optimizer that there is."""
        if self._has_begun or not self._join():
            return
        self._has_begun = True
        given = self._settings.optimizer
        living = LivingModels() if given is None else None
        for optimizer in living.optimizers() if living else [given]:
            if optimizer is not None and (follower := self._follow(optimizer)):
                with suppress(Exception):  # it may never step. If it does, this is tried again
                    if not follower.begin_check(self._replica(optimizer, living)).named:
                        follower.end_check()

    def _replica(self, optimizer: Optimizer, living: LivingModels | None = None) -> Replica:
        if (model := self._settings.model) is None:
            return Replica(optimizer, (living or LivingModels()).trained_by(optimizer))
        if getattr(model, "_is_fsdp_managed_module", False):  # its shards may be in a wrapper around it
            model = (living or LivingModels()).model_of(model).outermost
        return Replica(optimizer, [Model("", model)])

    def _discover(self, optimizer: Optimizer, *_: object) -> None:
        if not (self._depth or optimizer in self._followed):
            self.guarded(self._require_room)()
            with suppress(Exception):
                self._follow(unwrapped_optimizer(optimizer))

    def _require_room(self) -> None:
        if len(self._followers) == _MOST_OPTIMIZERS:
            raise Unwatchable(f"there are more than {_MOST_OPTIMIZERS} optimizers. Pass the one to watch.")

    def _follow(self, optimizer: Optimizer) -> Follower | None:
        if optimizer not in self._followed and len(self._followers) < _MOST_OPTIMIZERS:
            model = self._settings.model if self._settings.optimizer is None else None
            if model is not None and held_by(optimizer).keys().isdisjoint(map(id, model.parameters())):
                return None
            follower = Follower(self.guarded, self.result.steps)
            # They count the steps even after watching has ended, and guard all else that they do.
            before, after = (uncompiled(partial(hook, follower)) for hook in (self._before, self._after))
            self._block.enter_context(optimizer.register_step_pre_hook(before))
            self._block.enter_context(optimizer.register_step_post_hook(after))
            self._followed[optimizer] = follower
            self._followers.append(follower)
        found: Follower | None = self._followed.get(optimizer)
        return found

    def _before(self, follower: Follower, optimizer: Optimizer, *given: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        if not follower.verifier:
            self.guarded(self._first_step)(follower, optimizer)
        return self.guarded(follower.before_update)(*given) if follower.probe else None

    def _first_step(self, follower: Follower, optimizer: Optimizer) -> None:
        if not (rendezvous := self._join()):
            return
        is_elsewhere = self._settings.optimizer is None and threading.get_ident() != self._thread
        if is_elsewhere or PASSES.depth:  # waiting there could hold up the exchange
            raise Unwatchable("an optimizer steps inside a backward pass, or on another thread.")
        had_probe = follower.probe is not None
        self._begin()
        if not had_probe:
            (follower.probe or follower.begin_check(self._replica(optimizer))).is_late = True
        follower.verifier = ScriptVerifier(rendezvous, self._findings, self._settings.compressed_to)
        self._verified.append(follower)

    def _after(self, follower: Follower, optimizer: Optimizer, *_: object) -> None:
        self._depth = max(0, self._depth - 1)  # the block may begin inside a step
        if self._depth:
            return
        follower.after_update()
        follower.patience = max(follower.patience, 2 * (self.result.steps - follower.last_seen))
        self.result.steps = follower.last_seen = self.result.steps + 1
        if self.result.verdict in (Verdict.CONSISTENT, Verdict.APPROXIMATE):
            self.result.verdict = Verdict.UNCHECKED
            self.result.notes.append(f"Watching ended: {DESTROYED}")
        with suppress(Exception):
            self._waiting.close()
        for other in self._followers:
            if not self._is_on or self.result.steps - other.last_seen == other.patience:
                other.release()
        if self._is_on and follower.is_due(self._settings.every):
            self.guarded(lambda: follower.begin_check(follower.replica or self._replica(optimizer)))()

    def _end(self, reason: str) -> None:
        with suppress(Exception):
            reason = self._rendezvous.end(reason) if self._rendezvous else reason
            self._findings.abandon()
        self._ledger.add(Doubt(f"Watching ended: {reason}", waives=tuple(Stage)))
        self._update_result()
        self._stop()

    def _update_result(self) -> None:
        result = self.result
        result.finding, result.notes = self._ledger.finding, self._ledger.notes()
        result.steps_checked = self._findings.steps_checked
        if result.finding:
            result.verdict = Verdict.DIFFERENT

    def _stop(self) -> None:
        """The hooks stay until the step ends, since torch may be going through them now."""
        self._is_on = False
        if self._rendezvous:
            self._rendezvous.leave()

    def _print(self, text: str) -> None:
        with suppress(OSError, ValueError):  # standard error may be closed
            if not self._rank:
                print_stderr(text)
