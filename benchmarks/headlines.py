"""The README's headline figures, from the tables of the published studies."""

import pandas as pd

from bench.faults.catalogue import FAULTS
from bench.studies.faults import Deviation


def headlines(tables):
    frames = {name: pd.DataFrame(table.rows) for study in tables.values() for name, table in study.items()}
    lines = [
        _faults(frames["faults"]),
        _scripts(frames["mistakes"], frames["correct"]),
        _equivalence(frames["equivalence"]),
        _exact(frames["hashes"], frames["costs"]),
        _collectives(frames["collectives"]),
        _prediction(frames["errors"], frames["pollux"]),
    ]
    return "".join(f"- {line}\n" for line in lines)


def _faults(table):
    expected = {name: fault.cause for name, fault in FAULTS.items() if fault.cause}
    harmful = table[table["fault"].isin(expected)]
    caught = (harmful["cause"] == harmful["fault"].map(expected)).sum()
    silent = (harmful["curve at 10%"] == Deviation(step=None)).sum()
    return (
        f"{caught} of {len(harmful)} injected mistakes are caught and named. "
        f"A 10% tolerance on the loss curve misses {silent} of them."
    )


def _scripts(mistakes, correct):
    alarms = correct["verdict"].str.contains("different").sum()
    return (
        f"`check` names {mistakes['named'].sum()} of {len(mistakes)} mistakes in the example scripts, and "
        f"raises an alarm on {alarms} of {len(correct)} correct ones."
    )


def _equivalence(table):
    drift = table.loc[[workload.model == "resnet18" for workload in table["work"]], "drift of loss"].max()
    return (
        f"{table['different'].sum()} of {table['runs'].sum()} correct runs raise an alarm, "
        f"though their ResNet-18 losses drift {drift:.1%} apart."
    )


def _exact(hashes, costs):
    weights = hashes[hashes["reduction"] == "exact"].set_index("model").filter(like="rank")
    runs = weights.groupby("model").size().min() * len(weights.columns)
    sets = max(group.stack().nunique() for _, group in weights.groupby("model"))
    sent = costs["bytes"].median()
    return (
        f"With `reduction=exact`, {runs} combinations of backend and world size end in {sets} set of "
        f"weights, for {sent:.1f} times the bytes."
    )


def _collectives(table):
    largest = table[table["MB"] == table["MB"].max()].set_index("backend")
    ring, servers = largest.loc["bucketed"], largest.loc["byteps"]
    gain = servers["busbw MB/s"] / ring["busbw MB/s"]
    return (
        f"Given {servers['hosts'] - ring['hosts']} more hosts as servers, BytePS exchanges {servers['MB']:g} "
        f"MB among {servers['ranks']} workers {gain:.2f} times as fast as gloo's all-reduce "
        f"({servers['origin']})."
    )


def _prediction(published, pollux):
    error, perfect = "median error", "perfect scaling's median error"
    first, fitted = published.iloc[0], pollux[pollux["real runs"].str.endswith("4 nodes")]
    return (
        f"From a specification, `predict` is off by {first[error]:.1%} in the median on {first['number']} "
        f"published GPU runs, where assuming perfect scaling is off by {first[perfect]:.1%}. From runs on "
        f"up to 4 nodes it predicts 6 to 16 within {fitted[error].min():.0%} to {fitted[error].max():.0%}, "
        f"by model, against {fitted[perfect].min():.0%} to {fitted[perfect].max():.0%}."
    )
