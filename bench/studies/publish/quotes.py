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
from collections.abc import Iterator, Mapping

import pandas as pd

from bench.errors import BadInput
from bench.harness.faults.catalogue import FAULTS
from bench.report.table import MISSING, Table, escape_markdown, to_markdown
from bench.studies.faults import Deviation
from bench.studies.outcome import FIGURES, Outcome
from bench.studies.repositories.scoring import Score

_QUOTE = re.compile(r"(<!-- (?!end)([\w/+]+)(?:: ([^|>]*?)(?: \| (.*?))?)? -->\n)(?s:.*?)(<!-- end -->)")
_ERROR, _PERFECT = "median error", "perfect scaling's median error"


def with_quotes(page: str, outcomes: Mapping[str, Outcome]) -> str:
    """Return the page with every quotation made anew from the studies' outcomes."""
    return _QUOTE.sub(lambda match: match[1] + _quoted(outcomes, *match.group(2, 3, 4)) + match[5], page)


def claims_as_markdown(outcome: Outcome) -> str:
    return "".join(f"- {escape_markdown(str(claim))}\n" for claim in outcome.claims)


def by_case(figures: Table) -> Table:
    """Lay out the figures that are named `CASE: MEASURE`: a row for each case, a column for each measure.

    The column `target` has the different targets of a row's figures, in their order.
    """
    rows: dict[str, dict[str, str]] = {}
    targets: dict[str, list[str]] = {}
    formats = {}
    for figure in figures.rows:
        case, _, measure = figure["what"].partition(": ")
        if measure:
            rows.setdefault(case, {"case": case})[measure] = figure["figure"]
            formats[measure] = "s"  # which aligns it as a number
            if figure["target"]:
                targets.setdefault(case, []).append(figure["target"])
    for case, texts in targets.items():
        rows[case]["target"] = "; ".join(dict.fromkeys(texts))
    return Table(rows.values(), formats)


def _quoted(outcomes: Mapping[str, Outcome], source: str, columns: str | None, query: str | None) -> str:
    if source == "headlines":
        return "".join(f"- {line}\n" for line in _headlines(outcomes))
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


def on_faults(runs: pd.DataFrame, examples: pd.DataFrame) -> str:
    """Count a mistake as caught only if every run with it names its expected cause."""
    expected = {name: fault.cause for name, fault in FAULTS.items() if fault.cause}
    runs, examples = (table[table["fault"].isin(expected)] for table in (runs, examples))
    caught = (runs["cause"] == runs["fault"].map(expected)).groupby(runs["fault"]).all()
    silent = examples["curve at 10%"].tolist().count(Deviation(step=None))
    return (
        f"{caught.sum()} of {len(caught)} injected mistakes are caught and named, on every backend that they "
        f"were tried on ({len(runs)} runs). A 10% tolerance on the loss curve misses {silent} of them."
    )


def on_first_try(held_out: "pd.Series[str]", mended_on: "pd.Series[str]") -> str:
    """Give the scores of `check` on other people's scripts. Only the first is a forecast."""
    others = held_out[held_out != Score.RIGHT].value_counts().sort_index()
    rest = ", ".join(f"{score}: {count}" for score, count in others.items())
    return (
        f"At its first try, `check` gave the true answer on {(held_out == Score.RIGHT).sum()} of "
        f"{len(held_out)} scripts from public repositories that it had never seen{rest and f' ({rest})'}. "
        f"Of the {len(mended_on)} that it was mended on, it gets {(mended_on == Score.RIGHT).sum()}."
    )


def _headlines(outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    """Yield the README's headline figures, with a sentence or two for each."""

    def table(study: str, name: str) -> pd.DataFrame:
        return pd.DataFrame(outcomes[study].tables[name].rows)

    yield on_faults(table("faults", "faults"), table("faults", "by_fault"))
    yield on_first_try(*(table(name, "scripts")["score"] for name in ("first_try", "repositories")))
    works = table("equivalence", "equivalence")
    drift = works.loc[works["work"].str.startswith("resnet18,"), "drift of loss"].max()
    yield (
        f"{works['different'].sum()} of {works['runs'].sum()} correct runs raise an alarm. Yet rounding "
        f"alone puts the losses of two correct ResNet-18 runs up to {drift:.0%} apart."
    )
    weights = table("exact", "hashes").query("reduction == 'exact'").set_index("model").filter(like="rank")
    runs = weights.groupby("model").size().min() * len(weights.columns)
    sets = max(group.stack().nunique() for _, group in weights.groupby("model"))
    ending = "bit-identical weights" if sets == 1 else f"{sets} different sets of weights"
    yield (
        f"With `reduction=exact`, {runs} combinations of backend and world size end in {ending}. "
        f"It sends {table('exact', 'costs')['bytes'].median():.1f} times the bytes."
    )
    largest = table("collectives", "collectives").query("MB == MB.max()").set_index("backend")
    ring, servers = (largest.loc[[backend]].iloc[0] for backend in ("bucketed", "byteps"))
    gain = servers["busbw MB/s"] / ring["busbw MB/s"]
    yield (
        f"Given {servers['hosts'] - ring['hosts']} more hosts as servers, BytePS exchanges {servers['MB']:g} "
        f"MB among {servers['ranks']} workers {gain:.2f} times as fast as gloo's all-reduce "
        f"({servers['origin']})."
    )
    yield from _predictions(*(table("clusters", name) for name in ("pollux", "errors", "ranges")))


def _predictions(pollux: pd.DataFrame, errors: pd.DataFrame, ranges: pd.DataFrame) -> Iterator[str]:
    many = pollux[pollux["real runs"].str.endswith("4 nodes")]
    (three,) = pollux.loc[pollux["real runs"].str.contains("one run on"), _ERROR]
    yield (
        f"From step times measured on up to 4 real GPU nodes, `predict` gives those on 6 to 16 nodes with a "
        f"median error of {many[_ERROR].min():.0%} to {many[_ERROR].max():.0%}. From only three such "
        f"measurements, it is {three:.0%}. "
        f"Assuming perfect scaling is off by {many[_PERFECT].min():.0%} or more."
    )
    held_out, bad = errors.iloc[0], errors.iloc[-1]
    cloud = pollux[pollux["real runs"].str.endswith("specification")].iloc[0]
    yield (
        f"From a specification alone, its median error is {held_out[_ERROR]:.1%} on {held_out['number']} "
        f"published GPU runs (perfect scaling: {held_out[_PERFECT]:.1%}). But it is {bad[_ERROR]:.0%} on "
        f"runs that scale badly, and {cloud[_ERROR]:.0%} on one cloud whose links fell far short of "
        "their rate."
    )
    every, bad, good = (ranges.iloc[place] for place in (-3, -2, -1))
    held, left_out = "in the range", "in the range, its source left out"
    yield (
        f"So that prediction's range is wide where the exchange matters: {bad['its width']:.0%} of the step "
        f"on the published runs that scale badly, and {good['its width']:.0%} on the others. It holds "
        f"{cloud[held]:.0%} of that cloud's runs, and {every[held]:.0%} of the published ones, on which it "
        f"was fitted. With each source left out in turn it holds {every[left_out]:.0%}, and "
        f"{bad[left_out]:.0%} of the {bad['number']} that scale badly."
    )
