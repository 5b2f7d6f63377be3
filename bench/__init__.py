"""Lockstep: does this data-parallel backend train the same model, and how fast?

The names in `__all__` and `python -m bench` are public, and nothing else in this package is.
docs/architecture.md maps the packages below it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench.api import CheckResult, Results, check, load, run
    from bench.errors import BadInput
    from bench.parallel.entry import parallelize, replace_ddp
    from bench.verify.watch.context import Watched, watch

__version__ = "0.1.0"
__all__ = [
    "BadInput",
    "CheckResult",
    "Results",
    "Watched",
    "check",
    "load",
    "parallelize",
    "replace_ddp",
    "run",
    "watch",
]

_HOMES = {
    "BadInput": "errors",
    "Watched": "verify.watch.context",
    "watch": "verify.watch.context",
    "parallelize": "parallel.entry",
    "replace_ddp": "parallel.entry",
}


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, since some import torch and the rest must not."""
    if name not in __all__:
        raise AttributeError(f"module 'bench' has no attribute '{name}'")
    if name in ("parallelize", "replace_ddp"):
        # In a run of the script this starts the probe, which must not find their modules half imported.
        importlib.import_module("torch")
    return getattr(importlib.import_module(f"bench.{_HOMES.get(name, 'api')}"), name)
