"""Each packaged experiment's analysis: `analyse` in the module of its name. conf/experiment/ has its runs."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from bench.records.claims import Claims, write_claims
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


def conclude(name: str, runs: Sequence[Run], folder: Path) -> Outcome:
    """Also saves the claims, for `report`. It shows the module's docstring as what the study is about."""
    outcome = STUDIES[name](runs, folder)
    about = import_module(f"bench.studies.{name}").__doc__ or ""
    holding, failing = ([c.text for c in outcome.claims if c.holds == holds] for holds in (True, False))
    write_claims(folder, Claims(name, about, holding, failing))
    return outcome
