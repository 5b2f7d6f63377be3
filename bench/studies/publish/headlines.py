"""Write the README's headline figures: a sentence for each, from the tables of the published studies."""

from collections.abc import Mapping

import pandas as pd

from bench.harness.faults.catalogue import FAULTS
from bench.studies.faults import Deviation
from bench.studies.outcome import Outcome

_ERROR, _PERFECT = "median error", "perfect scaling's median error"


def headlines(outcomes: Mapping[str, Outcome]) -> str:
    """Return the headlines as a Markdown list."""

    def frames(study: str, *tables: str) -> list[pd.DataFrame]:
        return [pd.DataFrame(outcomes[study].tables[table].rows) for table in tables]

    lines = [
        on_faults(*frames("faults", "faults", "by_fault")),
        _scripts(*frames("scripts", "mistakes", "correct")),
        _equivalence(*frames("equivalence", "equivalence")),
        _exact(*frames("exact", "hashes", "costs")),
        _collectives(*frames("collectives", "collectives")),
        _from_measured_steps(*frames("clusters", "pollux")),
        _from_a_specification(*frames("clusters", "errors", "pollux")),
        _ranges(*frames("clusters", "ranges", "pollux")),
    ]
    return "".join(f"- {line}\n" for line in lines)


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


def _scripts(mistakes: pd.DataFrame, correct: pd.DataFrame) -> str:
    alarms = correct["verdict"].str.contains("different").sum()
    return (
        f"`check` names {mistakes['named'].sum()} of {len(mistakes)} mistakes in the example scripts, and "
        f"raises an alarm on {alarms} of {len(correct)} correct ones."
    )


def _equivalence(table: pd.DataFrame) -> str:
    drift = table.loc[[workload.model == "resnet18" for workload in table["work"]], "drift of loss"].max()
    return (
        f"{table['different'].sum()} of {table['runs'].sum()} correct runs raise an alarm. Yet rounding "
        f"alone puts the losses of two correct ResNet-18 runs up to {drift:.0%} apart."
    )


def _exact(hashes: pd.DataFrame, costs: pd.DataFrame) -> str:
    weights = hashes[hashes["reduction"] == "exact"].set_index("model").filter(like="rank")
    runs = weights.groupby("model").size().min() * len(weights.columns)
    sets = max(group.stack().nunique() for _, group in weights.groupby("model"))
    sent = costs["bytes"].median()
    ending = "bit-identical weights" if sets == 1 else f"{sets} different sets of weights"
    return (
        f"With `reduction=exact`, {runs} combinations of backend and world size end in {ending}. "
        f"It sends {sent:.1f} times the bytes."
    )


def _collectives(table: pd.DataFrame) -> str:
    largest = table[table["MB"] == table["MB"].max()].set_index("backend")
    ring, servers = (largest.loc[[backend]].iloc[0] for backend in ("bucketed", "byteps"))
    gain = servers["busbw MB/s"] / ring["busbw MB/s"]
    return (
        f"Given {servers['hosts'] - ring['hosts']} more hosts as servers, BytePS exchanges {servers['MB']:g} "
        f"MB among {servers['ranks']} workers {gain:.2f} times as fast as gloo's all-reduce "
        f"({servers['origin']})."
    )


def _from_measured_steps(pollux: pd.DataFrame) -> str:
    many = pollux[pollux["real runs"].str.endswith("4 nodes")]
    (three,) = pollux.loc[pollux["real runs"].str.contains("one run on"), _ERROR]
    return (
        f"From step times measured on up to 4 real GPU nodes, `predict` gives those on 6 to 16 nodes with a "
        f"median error of {many[_ERROR].min():.0%} to {many[_ERROR].max():.0%}. From only three such "
        f"measurements, it is {three:.0%}. "
        f"Assuming perfect scaling is off by {many[_PERFECT].min():.0%} or more."
    )


def _from_a_specification(published: pd.DataFrame, pollux: pd.DataFrame) -> str:
    held_out, bad = published.iloc[0], published.iloc[-1]
    (cloud,) = pollux.loc[pollux["real runs"].str.endswith("specification"), _ERROR]
    return (
        f"From a specification alone, its median error is {held_out[_ERROR]:.1%} on {held_out['number']} "
        f"published GPU runs (perfect scaling: {held_out[_PERFECT]:.1%}). But it is {bad[_ERROR]:.0%} on "
        f"runs that scale badly, and {cloud:.0%} on one cloud whose links fell far short of their rate."
    )


def _ranges(published: pd.DataFrame, pollux: pd.DataFrame) -> str:
    every, bad, good = (published.iloc[place] for place in (-3, -2, -1))
    cloud = pollux[pollux["real runs"].str.endswith("specification")].iloc[0]
    held, held_out = "in the range", "in the range, its source left out"
    return (
        f"So that prediction's range is wide where the exchange matters: {bad['its width']:.0%} of the step "
        f"on the published runs that scale badly, and {good['its width']:.0%} on the others. It holds "
        f"{cloud[held]:.0%} of that cloud's runs, and {every[held]:.0%} of the published ones, on which it "
        f"was fitted. With each source left out in turn it holds {every[held_out]:.0%}, and "
        f"{bad[held_out]:.0%} of the {bad['number']} that scale badly."
    )
