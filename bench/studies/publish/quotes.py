"""Fill in the figures that a Markdown page quotes, between one of these markers and `<!-- end -->`:

    <!-- STUDY/TABLE -->                      the whole table
    <!-- STUDY/TABLE: column, column -->      only those columns
    <!-- STUDY/TABLE: column | query -->      only the rows that a pandas query on the raw values selects
    <!-- STUDY+STUDY/TABLE -->                the rows of both studies' tables
    <!-- STUDY/claims -->
    <!-- headlines -->

A benchmark's TABLE is `figures`, or `by_case`, which lays those out with a row for each case. The STUDY
`clusters` has the tables of `predict` on other people's runs.
"""

import re
from collections.abc import Mapping

import pandas as pd

from bench.errors import BadInput
from bench.report.table import MISSING, Table, escape_markdown, to_markdown
from bench.studies.outcome import FIGURES, Outcome
from bench.studies.publish.headlines import headlines

_QUOTE = re.compile(r"(<!-- (?!end)([\w/+]+)(?:: ([^|>]*?)(?: \| (.*?))?)? -->\n)(?s:.*?)(<!-- end -->)")


def with_quotes(page: str, outcomes: Mapping[str, Outcome]) -> str:
    """Return the page with every quotation made anew from the studies' outcomes."""

    def quotation(match: re.Match[str]) -> str:
        opening, source, columns, query, end = match.groups()
        return f"{opening}{_quoted(source, columns, query, outcomes)}{end}"

    return _QUOTE.sub(quotation, page)


def claims_as_markdown(outcome: Outcome) -> str:
    return "".join(f"- {escape_markdown(str(claim))}\n" for claim in outcome.claims)


def by_case(figures: Table) -> Table:
    """Lay out the figures that are named `CASE: MEASURE`: a row for each case, a column for each measure."""
    rows: dict[str, dict[str, str]] = {}
    formats = {}
    for figure in figures.rows:
        case, _, measure = figure["what"].partition(": ")
        if measure:
            rows.setdefault(case, {"case": case})[measure] = figure["figure"]
            formats[measure] = "s"  # which aligns it as a number
    return Table(rows.values(), formats)


def _quoted(source: str, columns: str | None, query: str | None, outcomes: Mapping[str, Outcome]) -> str:
    if source == "headlines":
        return headlines(outcomes)
    names, title = source.split("/")
    if title == "claims":
        return claims_as_markdown(outcomes[names])
    found = [outcomes[name].tables for name in names.split("+")]
    tables = [by_case(own[FIGURES]) if title == "by_case" else own[title] for own in found]
    rows = [row for table in tables for row in table.rows]
    if query:
        selected = pd.DataFrame(rows, dtype=object).fillna(MISSING).query(query)
        rows = [rows[index] for index in selected.index]
    if not rows:
        raise BadInput(f"A page's quotation of {source} selects no row. Change its query, {query!r}.")
    return to_markdown(Table(rows, tables[0].formats, columns.split(", ") if columns else tables[0].columns))
