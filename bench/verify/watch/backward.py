"""The old form of `listening`, until watch/probe.py is a listener."""

from contextlib import ExitStack
from typing import Any

from bench.probe.hooks import Hook, Listener, is_accumulating, listening
from bench.verify.evidence import Loss
from bench.verify.watch import losses


def describe_loss(backward: Any, _: object) -> Loss:
    return losses.describe_loss(backward)


class _Passes:
    @property
    def depth(self) -> bool:
        return is_accumulating()

    def listening(self, before: Hook, after: Hook) -> ExitStack:
        class Passes(Listener):
            def before_backward(self, backward: Any) -> None:
                before(backward, None)

            def after_backward(self, backward: Any) -> None:
                after()

        return listening(Passes())


PASSES = _Passes()
