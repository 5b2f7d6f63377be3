"""Each packaged experiment's analysis: `analyse` in the module of its name. conf/experiment/ has its runs."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from bench.report.runs import Run
from bench.studies.outcome import Outcome

_MEASUREMENTS = (
    "collectives",
    "scaling",
    "sharding",
    "prediction",
    "equivalence",
    "exact",
    "faults",
    "scripts",
)
_PUBLIC_CASES = ("byteps_loss_curve", "duplicate_data", "multi_node", "large_batch", "adaptive_batch")
STUDIES: dict[str, Callable[[Sequence[Run], Path], Outcome]] = {
    name: import_module(f"bench.studies.{name}").analyse for name in (*_MEASUREMENTS, *_PUBLIC_CASES)
}
