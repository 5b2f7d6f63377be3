"""The old form of `listening`, until watch/probe.py is a listener."""

from contextlib import ExitStack
from typing import Any

from bench.probe.hooks import Hook, Listener, listening


def listening_to_calls(before: Hook, after: Hook) -> ExitStack:
    class Calls(Listener):
        def before_call(self, module: Any, args: Any, kwargs: Any) -> None:
            before(module)

        def after_call(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
            after(module, (args, kwargs))

    return listening(Calls())
