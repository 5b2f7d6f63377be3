"""Each packaged experiment's analysis. Its runs are listed in conf/experiment/."""

from collections.abc import Callable, Sequence
from pathlib import Path

from bench.report.runs import Run
from bench.studies import collectives, equivalence, exact, faults, scaling
from bench.studies.outcome import Outcome

STUDIES: dict[str, Callable[[Sequence[Run], Path], Outcome]] = {
    "collectives": collectives.analyse,
    "scaling": scaling.analyse,
    "equivalence": equivalence.analyse,
    "exact": exact.analyse,
    "faults": faults.analyse,
}
