"""What a benchmark finds, and the file that keeps it: every round's value, from which tables are made."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from bench.records.formats import Format, as_json
from bench.report.statistics import estimate
from bench.report.table import Table

FOLDER = "benchmarks"
_FORMAT = Format()
_COUNT = "count"


@dataclass(frozen=True)
class Figure:
    """The median of the values; or, of truths, the share that hold."""

    what: str
    values: Sequence[float]
    form: str = ".2f"
    at_most: float | None = None
    at_least: float | None = None

    @classmethod
    def counting(cls, what, truths, **target):
        return cls(what, [int(truth) for truth in truths], _COUNT, **target)

    @property
    def estimate(self):
        return estimate([sum(self.values) / len(self.values)] if self.form == _COUNT else self.values)

    @property
    def text(self):
        if self.form == _COUNT:
            return f"{sum(self.values)} of {len(self.values)}"
        return format(self.estimate, self.form)

    def __str__(self):
        found, target = self.estimate, ""
        if self.at_most is not None or self.at_least is not None:
            bound, sign = (self.at_most, 1) if self.at_least is None else (self.at_least, -1)
            outcome = "met" if sign * found.median <= sign * bound else "MISSED"
            doubt = ", within the interval" if found.low < bound < found.high else ""
            target = f"target {'at most' if sign > 0 else 'at least'} {bound}: {outcome}{doubt}"
        return f"  {self.what:<74} {self.text:<24} {target}".rstrip()


@dataclass(frozen=True)
class BenchmarkRecord:
    about: str
    environment: dict
    figures: Sequence[Figure]

    @classmethod
    def read(cls, path):
        fields = _FORMAT.migrate(json.loads(path.read_bytes()), path)
        return cls(**fields | {"figures": [Figure(**figure) for figure in fields["figures"]]})

    def write(self, path):
        figures = [
            {"what": one.what, "values": [round(value, 6) for value in one.values], "form": one.form}
            for one in self.figures
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_json(vars(self) | {"figures": figures}, _FORMAT))

    @property
    def table(self):
        rows = (
            {"what": one.what, "rounds": None if one.form == _COUNT else len(one.values), "figure": one.text}
            for one in self.figures
        )
        return Table(rows, {"figure": "s"}).without_empty_columns()

    @property
    def by_case(self):
        """Of the figures named `CASE: MEASURE`: a row for each case, and a column for each measure."""
        rows = {}
        for one in self.figures:
            case, _, measure = one.what.partition(": ")
            if measure:
                rows.setdefault(case, {"case": case})[measure] = one.text
        measures = {name for row in rows.values() for name in row} - {"case"}
        return Table(rows.values(), dict.fromkeys(measures, "s"))


def ratios(above, below):
    """Of interleaved launches, round by round, so that a drift in the machine's speed cancels."""
    return [a / b for a, b in zip(above, below, strict=True)]
