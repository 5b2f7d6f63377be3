"""One page that holds every table and plot, and needs no other file."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jinja2

from bench.records import Verdict
from bench.report.formats import Table, is_numeric
from bench.report.plots import MOST_PANELS
from bench.report.statistics import Estimate

# Each plot's caption, and the table that it stands below.
PLOTS = {
    "verdicts": ("How many runs of each backend had each verdict.", "runs"),
    "loss": (
        "Loss curves. Two or more serial runs that differ only in summation order make a grey band.",
        "runs",
    ),
    "scaling": ("Efficiency against one plain process. Bars are the intervals.", "scaling"),
    "split": ("Where a step's time goes.", "split"),
    "bandwidth": ("Bus bandwidth against message size.", "bandwidth"),
}
# What a table that is not there would take.
_NEEDS = {
    "scaling": "a run with backend=serial nodes=1 beside the others, on the same kind of hardware and with "
    "the same other keys, as in experiment=scaling",
    "bandwidth": "runs with model=payload, as in experiment=collectives",
}

_KINDS = {"label": "label", "command": "command"} | dict.fromkeys(
    ("finding", "what happened", "why"), "prose"
)


def page(tables: Sequence[Table], images: Mapping[str, bytes], runs: int) -> str:
    sections = []
    for table in tables:
        kinds = {
            str(name): _KINDS.get(str(name), "number" * is_numeric(column))
            for name, column in table.shown.items()
        }
        plots = [
            (caption, base64.b64encode(images[name]).decode())
            for name, (caption, below) in PLOTS.items()
            if below == table.name and name in images
        ]
        sections.append({"table": table, "kinds": kinds, "rows": _cells(table, kinds), "plots": plots})
    absent = {name: needs for name, needs in _NEEDS.items() if all(table.name != name for table in tables)}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    return template.render(sections=sections, runs=runs, absent=absent, most_panels=MOST_PANELS)


def _cells(table: Table, kinds: Mapping[str, str]) -> Iterator[list[tuple[str, object, str]]]:
    """Each cell's text, what it sorts by, and its class."""
    for texts, row in zip(table.shown.to_numpy(), table.rows, strict=True):
        keys = (row.get(column) for column in kinds)
        yield [
            (
                text,
                key.median if isinstance(key, Estimate) else key,
                "different" if (column, key) == ("verdict", Verdict.DIFFERENT) else kinds[column],
            )
            for text, key, column in zip(texts, keys, kinds, strict=True)
        ]
