"""Every study ends in an `Outcome`. A benchmark's is made here from its figures: each target is a claim."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import cast

import pandas as pd

from bench.records.benchmark import Figure
from bench.records.schema import Claim
from bench.report.runs import Run
from bench.report.statistics import estimate
from bench.report.table import Row, Table, to_csv

FIGURES = "figures"  # the name of a benchmark's table
_KEY = "A figure is the median of its rounds, with its interval, which has 95% confidence from six rounds on."


@dataclass(frozen=True)
class Outcome:
    """What a study found. The command exits 4 if one of the claims does not hold."""

    tables: Mapping[str, Table]  # by the name of the CSV file
    claims: Sequence[Claim]
    notes: Sequence[str] = ()

    def write_tables(self, folder: Path) -> None:
        for name, table in self.tables.items():
            (folder / f"{name}.csv").write_text(to_csv(table, formatted=True), "utf-8")


def rows_of(frame: pd.DataFrame) -> list[Row]:
    """Return the rows of a frame whose columns have names, as a `Table` takes them."""
    return cast(list[Row], frame.to_dict("records"))


def true_of_all(text: str, truths: Sequence[bool]) -> Claim:
    """Return a claim such as "3 of 3 TEXT". It does not hold if there is nothing to count."""
    return Claim(f"{sum(truths)} of {len(truths)} {text}", bool(truths) and all(truths))


def true_of_none(text: str, truths: Sequence[bool]) -> Claim:
    return Claim(f"{sum(truths)} of {len(truths)} {text}", not any(truths))


def all_agree(runs: Iterable[Run]) -> Claim:
    """Return the claim that each of these runs was checked, and trained the model that one process would."""
    return true_of_none("correct runs are different or unchecked", [not run.record.agrees for run in runs])


def outcome_of_figures(figures: Sequence[Figure], about: str) -> Outcome:
    """Return a table with a row for each figure, and a claim for each that has a target."""
    rows, claims = [], []
    for figure in figures:
        target = _target(figure)
        rounds = None if figure.is_count else len(figure.values)
        row = {"what": figure.what, "rounds": rounds, "figure": _text(figure)}
        rows.append(row | {"target": target and target.text})
        if target:
            claims.append(Claim(describe_figure(figure), target.holds))
    return Outcome({FIGURES: Table(rows, {"figure": "s"}).without_empty_columns()}, claims, [about, _KEY])


def describe_figure(figure: Figure) -> str:
    """Return one line with the figure, and beside it any target and whether that was met."""
    target = _target(figure)
    return f"{figure.what}: {_text(figure)}" + (f", target {target.text}" if target else "")


def _text(figure: Figure) -> str:
    values = figure.values
    return f"{sum(values)} of {len(values)}" if figure.is_count else format(estimate(values), figure.form)


def _target(figure: Figure) -> Claim | None:
    """Judge the median. If the target lies within the interval, say that it could have gone either way."""
    found = estimate([fmean(figure.values)] if figure.is_count else figure.values)
    if figure.at_least is not None:
        side, bound, is_met = "at least", figure.at_least, found.median >= figure.at_least
    elif figure.at_most is not None:
        side, bound, is_met = "at most", figure.at_most, found.median <= figure.at_most
    else:
        return None
    doubt = ", within the interval" if found.low < bound < found.high else ""
    return Claim(f"{side} {bound}: {'met' if is_met else 'MISSED'}{doubt}", is_met)
