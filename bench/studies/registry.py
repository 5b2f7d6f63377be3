"""The list of all studies and benchmarks. A study's module is imported only when that study runs.

To add one, write conf/experiment/NAME.yaml and list NAME here. Its lines are of one of three kinds:

- A line of overrides is a run or a sweep. The module's `NAME(runs, folder)` returns the `Outcome`, and the
  first line of that function's docstring is what `report` says the study is about.
- `case=NAME` checks a script in a public repository. Its study concludes as one of runs does.
- `repeats=N -- PART KEY=VALUE ...` calls the module's `PART(N, KEY=VALUE, ...)`, which times whatever is no
  plain run, and yields `Figure`s. They are stored, and make the outcome.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from bench import records
from bench.errors import BadInput, format_error
from bench.records.benchmark import BENCHMARK, Figure, read_benchmarks
from bench.records.formats import write_claims
from bench.records.schema import Claims
from bench.report.runs import Run
from bench.studies.outcome import Outcome, outcome_of_figures

# The statuses of a check that came to an end by itself.
ANSWERED = (records.Status.OK, records.Status.FAILED)


class Study(NamedTuple):
    """Where a study's code is, and the size at which `make results` runs it."""

    module: str
    published_size: str = "full"
    # It runs other people's scripts. One that fails under `check` is then a result, and no unfinished run.
    needs_clones: bool = False
    is_run_once: bool = False  # once it is published, `make results` never replaces it

    def function(self, name: str) -> Any:
        return getattr(import_module(f"bench.studies.{self.module}"), name, None)


BENCHMARKS = {
    **dict.fromkeys(("overhead", "checking", "growth", "statistics", "watching"), Study("benchmarks.costs")),
    **dict.fromkeys(("startup", "predicting", "reporting", "network_time"), Study("benchmarks.costs")),
    **dict.fromkeys(("checking_scripts", "long_check", "simulator"), Study("benchmarks.checks")),
    "loopback": Study("benchmarks.backends"),
    "crossing": Study("benchmarks.crossing"),
    "own_script": Study("benchmarks.own_scripts"),
    "published_scripts": Study("benchmarks.own_scripts", needs_clones=True),
    **dict.fromkeys(("computing", "idle"), Study("benchmarks.backends")),
    **dict.fromkeys(("within_nodes", "wire", "exact_reduction"), Study("benchmarks.backends")),
    **dict.fromkeys(("diagnoses", "alarms"), Study("benchmarks.diagnoses")),
    **dict.fromkeys(("network_faults", "network_compute"), Study("benchmarks.diagnoses")),
}
# Two cores manage each published size in an hour at most. Only the scaling grid takes over two hours.
STUDIES = {
    "equivalence": Study("equivalence"),
    "faults": Study("faults"),
    "scripts": Study("scripts"),
    "repositories": Study("repositories.scoring", needs_clones=True),
    "first_try": Study("repositories.scoring", needs_clones=True, is_run_once=True),
    "exact": Study("equivalence"),
    "ordered": Study("equivalence"),
    "collectives": Study("scaling", "medium"),
    "scaling": Study("scaling"),
    "rivals": Study("scaling"),
    "sharding": Study("scaling", "medium"),
    "sending_less": Study("sending_less"),
    "prediction": Study("prediction", "quick"),
    "byteps_loss_curve": Study("byteps_loss_curve", "medium"),
    "duplicate_data": Study("duplicate_data", "medium"),
    "multi_node": Study("multi_node"),
    "large_batch": Study("large_batch", "medium"),
    "adaptive_batch": Study("adaptive_batch", "medium"),
    **BENCHMARKS,
}


def has_its_result(name: str, record: records.Record) -> bool:
    """Return whether the study `name` can conclude from this record, so that a resume has nothing to do."""
    counts_failures = name in STUDIES and STUDIES[name].needs_clones
    return record.status in ANSWERED if counts_failures else record.is_finished


def find_part(
    name: str, words: Sequence[str], repeats: int, clones: str | None = None
) -> Callable[[], Iterator[Figure]]:
    """Return the call that the words after a line's `--` stand for, without making it."""
    part = BENCHMARKS[name].function(words[0]) if name in BENCHMARKS else None
    if not inspect.isgeneratorfunction(part):
        raise BadInput(
            f"There is no benchmark {name!r} with a part {words[0]}. Extend a packaged one, as in "
            "`defaults: [overhead]`, and copy its lines from conf/experiment/."
        )
    pairs = (word.partition("=") for word in words[1:])
    arguments: dict[str, Any] = {key: int(value) if value.isdecimal() else value for key, _, value in pairs}
    if BENCHMARKS[name].needs_clones:
        arguments["clones"] = clones
    try:
        inspect.signature(part).bind(repeats, **arguments)
    except TypeError as error:
        keys = ", ".join(list(inspect.signature(part).parameters)[1:]) or "no keys"
        raise BadInput(f"The line {' '.join(words)!r} is wrong: {error}. Its part takes {keys}.") from error
    return partial(part, repeats, **arguments)


def conclude(name: str, runs: Sequence[Run], folder: Path) -> Outcome:
    """Return the outcome of a finished study, and write its plots and claims into its folder."""
    try:
        parts = [] if runs else read_benchmarks(folder)
    except records.READ_ERRORS as error:
        why = format_error(error)
        raise BadInput(f"A {BENCHMARK} in {folder} is damaged: {why}. Delete it, and resume.") from error
    if parts:
        about = f"{parts[0].about}."
        outcome = outcome_of_figures([figure for part in parts for figure in part.figures], about)
    elif name in BENCHMARKS:
        raise BadInput(f"The lines of experiment={name} must name its parts, as in conf/experiment/.")
    else:
        analyse = STUDIES[name].function(name)
        about = analyse.__doc__.splitlines()[0]
        outcome = analyse(runs, folder)
    holding = [claim.text for claim in outcome.claims if claim.holds]
    failing = [claim.text for claim in outcome.claims if not claim.holds]
    write_claims(folder, Claims(name, about, holding, failing))
    return outcome
