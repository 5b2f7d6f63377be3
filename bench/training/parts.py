"""The pieces that the loop is assembled from. A fault is one of them, replaced."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.backends.base import Attach, Wiring
from bench.workloads.plan import Plan


@dataclass(frozen=True)
class Parts:
    plan: Plan
    rate: Callable[[int], float]
    attach: Attach
    wiring: Wiring
