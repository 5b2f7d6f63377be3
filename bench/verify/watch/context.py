"""`bench.watch`: the checks that can be made from inside someone else's training loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import disable as uncompiled
from torch.optim import Optimizer

from bench.errors import BadInput, format_error, not_one_of
from bench.records import Cause, Verdict
from bench.system.progress import print_stderr
from bench.verify.bounds import COMPRESSIONS
from bench.verify.evidence import Evidence
from bench.verify.ledger import Ledger
from bench.verify.observations import Doubt, Note, Stage
from bench.verify.watch.closures import after_closure
from bench.verify.watch.probe import Hook, ScriptProbe, weights_evidence
from bench.verify.watch.rendezvous import Rendezvous, Unwatchable
from bench.verify.watch.unwrap import unwrapped_optimizer
from bench.verify.watch.verifier import ScriptVerifier
from bench.verify.watch.watched import Watched

__all__ = ["Watched", "watch"]

# Gloo and threads cannot wait for ever.
_LONGEST_TIMEOUT = 1e6
_DESTROYED = "The process group was destroyed inside the block, so the final weights were not compared."


@contextmanager
def watch(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    every: int = 100,
    expect: str | Sequence[str] = (),
    compression: Literal["none", "fp16", "bf16"] = "none",
    timeout: float = 120,
) -> Iterator[Watched]:
    """Check the training loop inside this block. Every rank must enter it. Rank 0 prints what is found.

    Step 0, the powers of two and each `every`-th step are checked. `expect` names causes that are intended,
    and `compression` declares a 16-bit exchange. It waits at most `timeout` seconds for the other ranks.
    Bad arguments raise `BadInput`. After that, whatever goes wrong ends the watching and not the training.
    """
    expected, optimizer = (
        [expect] if isinstance(expect, str) else list(expect),
        unwrapped_optimizer(optimizer),
    )
    _refuse_bad_arguments(model, optimizer, every, expected, compression, timeout)
    watcher, seconds = (
        _Watcher(model, optimizer, every, Ledger(expected)),
        min(float(timeout), _LONGEST_TIMEOUT),
    )
    try:
        watcher.guarded(watcher.start)(COMPRESSIONS[compression], seconds)
        yield watcher.result
        watcher.guarded(watcher.conclude)()
    finally:
        watcher.close()


def _is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def _refuse_bad_arguments(
    model: Any, optimizer: Any, every: int, expected: list[str], compression: str, timeout: Any
) -> None:
    if not (isinstance(model, nn.Module) and isinstance(optimizer, Optimizer)):
        raise BadInput("watch takes an nn.Module and a torch optimizer. Call bench.watch(model, optimizer).")
    if type(every) is not int or every < 1:
        raise BadInput(f"every={every} is not a whole number from 1 on. Use every=100, say.")
    if not (isinstance(timeout, Real) and float(timeout) > 0):
        raise BadInput(f"timeout={timeout} is not a number of seconds above 0. Use timeout=120, say.")
    for key, values, known in (
        ("expect", expected, list(Cause)),
        ("compression", [compression], list(COMPRESSIONS)),
    ):
        if unknown := [value for value in values if value not in known]:
            raise not_one_of(key, unknown[0], known)
    # Among several ranks, or if all are flat, they may be shards of this model's.
    held = [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]
    if _is_alone() and set(model.parameters()).isdisjoint(held) and any(p.dim() > 1 for p in held):
        raise BadInput(
            "The optimizer holds none of this model's parameters. Pass the two that belong together."
        )


class _Watcher:
    """The hooks in the script, and the guard through which each of them runs."""

    _verifier: ScriptVerifier

    def __init__(self, model: nn.Module, optimizer: Optimizer, every: int, ledger: Ledger) -> None:
        self.result, self._ledger = Watched(), ledger
        self._model, self._optimizer, self._every = model, optimizer, every
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._rendezvous: Rendezvous | None = None
        self._probe: ScriptProbe | None = None
        self._block, self._step = ExitStack(), ExitStack()  # what to undo when each ends
        self._is_on = True
        self._depth = 0  # an optimizer's step may call its parent class's

    def guarded(self, action: Hook) -> Hook:
        """Nothing that goes wrong in a check may reach the training, or keep the other ranks waiting."""

        def run(*arguments: Any) -> Any:
            if not self._is_on:
                return None
            try:
                outcome = action(*arguments)
            except Unwatchable as reason:
                self._end(str(reason))
            except Exception as error:
                self._end(f"watch itself failed on rank {self._rank}, with {format_error(error)}")
            else:
                self._update_result()
                if self.result.finding:
                    self._stop()
                    self._print(str(replace(self.result, notes=[])))
                return outcome
            return None

        hook: Hook = uncompiled(run)
        return hook

    def start(self, compressed_to: torch.dtype | None, timeout: float) -> None:
        if _is_alone():
            self._ledger.add(Note("There is one rank, or init_process_group has yet to be called."))
            self._stop()
            return
        self._rendezvous = Rendezvous(timeout, self._block)
        self._verifier = ScriptVerifier(self._rendezvous, self._ledger, compressed_to)
        if not hasattr(optimizer := self._optimizer, "_optimizer_step_pre_hooks"):
            raise Unwatchable(f"{type(optimizer).__name__} takes no step hooks.")
        # They count the steps even after watching has ended, and guard all else that they do.
        self._block.enter_context(optimizer.register_step_pre_hook(uncompiled(self._before_update)))
        self._block.enter_context(optimizer.register_step_post_hook(uncompiled(self._after_update)))
        self._begin_checked_step()
        self._rendezvous.connect()

    def conclude(self) -> None:
        assert self._rendezvous
        if self._depth:
            raise Unwatchable("an optimizer step did not return.")
        if self._rendezvous.world_exists:
            self.result.verdict = self._verifier.conclude(self._weights())
        elif (reason := self._rendezvous.end(_DESTROYED)) == _DESTROYED:
            self._ledger.add(Note(_DESTROYED))
            self.result.verdict = self._verifier.conclude(None)
        else:
            raise Unwatchable(reason)
        self._stop()

    def close(self) -> None:
        if self._is_on:
            self._end(f"rank {self._rank} left the block with an exception.")
        for stack in (self._step, self._block):
            with suppress(Exception):
                stack.close()
        self._print(str(self.result))

    def _end(self, reason: str) -> None:
        with suppress(Exception):
            reason = self._rendezvous.end(reason) if self._rendezvous else reason
            self._verifier.abandon()
        self._ledger.add(Doubt(f"Watching ended: {reason}", waives=tuple(Stage)))
        self._update_result()
        self._stop()

    def _update_result(self) -> None:
        result = self.result
        result.finding, result.notes = self._ledger.finding, self._ledger.notes()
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

    def _weights(self) -> Evidence:
        return weights_evidence(self.result.steps, self._model, self._optimizer)

    def _begin_checked_step(self) -> None:
        self._probe = ScriptProbe(self._model, self._optimizer)
        self._probe.attach(self.guarded, self._step)

    def _before_update(self, _: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._depth += 1
        if self._probe and self._depth == 1:
            return self.guarded(self._check_step)(self._probe, arguments, named)
        return None

    def _check_step(self, probe: ScriptProbe, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        unchecked = [self._weights()]  # L-BFGS calls its closure again for other weights

        def check() -> None:
            if unchecked:
                with torch.no_grad():
                    self._verifier.before_update(probe.evidence(unchecked.pop()), probe)
                self.result.steps_checked = self._verifier.steps_checked

        return after_closure(self.guarded(check), arguments, named)

    def _after_update(self, *_: object) -> None:
        self._depth = max(0, self._depth - 1)  # the block may begin inside a step
        if self._depth:
            return
        if self._probe:
            self._probe = None
            with suppress(Exception):
                self._step.close()
            self.guarded(lambda: self._verifier.after_update(self._weights()))()
        self.result.steps += 1
        step = self.result.steps
        if self._is_on and (
            step.bit_count() == 1 or not step % self._every or self._verifier.needs_next_step
        ):
            self.guarded(self._begin_checked_step)()
