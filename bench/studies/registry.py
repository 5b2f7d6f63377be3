"""Each packaged experiment's analysis. Its runs are listed in conf/experiment/."""

from collections.abc import Callable, Sequence
from pathlib import Path

from bench.report.runs import Run
from bench.studies import equivalence, exact, faults
from bench.studies.outcome import Outcome

STUDIES: dict[str, Callable[[Sequence[Run], Path], Outcome]] = {
    "equivalence": equivalence.analyse,
    "exact": exact.analyse,
    "faults": faults.analyse,
}
