"""The compiler's and the exporter's entry points. Importing those is slow, so modules go by name."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

# Dynamo calls it with a callback on the way into compiled code, and with None on the way out.
SWITCH_COMPILER = ("torch._dynamo.eval_frame", "_maybe_set_eval_frame")
EXPORT = ("torch.export._trace", "_export")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Do as `torch.compiler.disable` does, but import the compiler only at the first call."""
    return torch._disable_dynamo(function)
