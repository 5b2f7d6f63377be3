"""`bench.watch`: the checks that can be made from inside someone else's training loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from bench.errors import BadInput, not_one_of
from bench.probe.models import parameters_of, unwrapped_optimizer
from bench.records import Cause
from bench.verify.bounds import COMPRESSIONS
from bench.verify.watch.verifier import Findings, Watched
from bench.verify.watch.watcher import Watcher, is_alone

__all__ = ["Watched", "watch"]

# Gloo and threads cannot wait for ever.
_LONGEST_TIMEOUT = 1e6


@contextmanager
def watch(
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    *,
    every: int = 100,
    expect: str | Sequence[str] = (),
    compression: Literal["none", "fp16", "bf16"] = "none",
    timeout: float = 120,
) -> Iterator[Watched]:
    """Check the training loop inside this block. Every rank must enter it. Rank 0 prints what is found.

    Without `model` or `optimizer` it finds them by itself. The process group may be made inside the block.
    Step 0, the powers of two and each `every`-th step are checked. `expect` names causes that are intended,
    and `compression` declares a 16-bit exchange. It waits at most `timeout` seconds for the other ranks.
    Bad arguments raise `BadInput`. After that, whatever goes wrong ends the watching and not the training.
    """
    expected = [expect] if isinstance(expect, str) else list(expect)
    optimizer = unwrapped_optimizer(optimizer)
    _refuse_bad_arguments(model, optimizer, every, expected, compression, timeout)
    findings = Findings(expected, COMPRESSIONS[compression])

    def is_planned(step: int) -> bool:
        return step.bit_count() == 1 or not step % every

    watcher = Watcher(findings, model, optimizer, is_planned, min(float(timeout), _LONGEST_TIMEOUT))
    try:
        watcher.guarded(watcher.start)()
        yield findings.result
        watcher.guarded(watcher.conclude)()
    except SystemExit as request:
        if not request.code:
            watcher.guarded(watcher.conclude)()
        raise
    finally:
        watcher.close()


def _refuse_bad_arguments(
    model: Any, optimizer: Any, every: int, expected: list[str], compression: str, timeout: Any
) -> None:
    if not (isinstance(model, nn.Module | None) and isinstance(optimizer, Optimizer | None)):
        remedy = "Call bench.watch(model, optimizer), or bench.watch() to have them found."
        raise BadInput(f"watch takes an nn.Module and a torch optimizer. {remedy}")
    if type(every) is not int or every < 1:
        raise BadInput(f"every={every} is not a whole number from 1 on. Use every=100, say.")
    if not (isinstance(timeout, Real) and float(timeout) > 0):
        raise BadInput(f"timeout={timeout} is not a number of seconds above 0. Use timeout=120, say.")
    for cause in expected:
        if cause not in list(Cause):
            raise not_one_of("expect", cause, list(Cause))
    if compression not in list(COMPRESSIONS):
        raise not_one_of("compression", compression, list(COMPRESSIONS))
    # Among several ranks, or if all are flat, they may be shards of this model's.
    held = parameters_of(optimizer) if optimizer and hasattr(optimizer, "param_groups") else []
    is_foreign = model is not None and set(held).isdisjoint(model.parameters())
    if is_foreign and is_alone() and any(parameter.dim() > 1 for parameter in held):
        remedy = "Pass the two that belong together."
        raise BadInput(f"The optimizer holds none of this model's parameters. {remedy}")
