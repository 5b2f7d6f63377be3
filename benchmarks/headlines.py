"""The README's headline figures, from the tables of the published studies."""

from bench.faults.catalogue import FAULTS


def headlines(tables):
    lines = [
        _faults(tables["faults"]["faults"]),
        _equivalence(tables["equivalence"]["equivalence"]),
        _exact(**tables["exact"]),
        _collectives(tables["collectives"]["collectives"]),
        _prediction(tables["prediction"]["prediction"]),
    ]
    return "".join(f"- {line}\n" for line in lines)


def _percent(column):
    return column.str.rstrip("%").astype(float)


def _faults(table):
    expected = {name: fault.cause for name, fault in FAULTS.items() if fault.cause}
    harmful = table[table["fault"].isin(expected)]
    caught = (harmful["cause"] == harmful["fault"].map(expected)).sum()
    silent = (harmful["curve at 10%"] == "silent").sum()
    return (
        f"{caught} of {len(harmful)} injected mistakes are caught and named. "
        f"A 10% tolerance on the loss curve misses {silent} of them."
    )


def _equivalence(table):
    drift = _percent(table.loc[table["work"].str.startswith("resnet18"), "drift of loss"]).max()
    return (
        f"{table['different'].sum()} of {table['runs'].sum()} correct runs raise an alarm, "
        f"though their ResNet-18 losses drift {drift:.0f}% apart."
    )


def _exact(hashes, costs):
    weights = hashes[hashes["reduction"] == "exact"].set_index("model").filter(like="rank")
    runs = weights.groupby("model").size().min() * len(weights.columns)
    sets = max(own.stack().nunique() for _, own in weights.groupby("model"))
    sent = costs.loc[costs["bytes"] != "-", "bytes"].astype(float).median()
    return (
        f"With `reduction=exact`, {runs} combinations of backend and world size end in {sets} set of "
        f"weights, for {sent:.1f} times the bytes."
    )


def _collectives(table):
    largest = table[table["MB"].astype(float) == table["MB"].astype(float).max()].set_index("backend")
    ring, servers = largest.loc["bucketed"], largest.loc["byteps"]
    gain = float(servers["busbw MB/s"]) / float(ring["busbw MB/s"])
    return (
        f"Given {servers['hosts'] - ring['hosts']} more hosts as servers, BytePS exchanges {servers['MB']} "
        f"MB among {servers['ranks']} workers {gain:.2f} times as fast as gloo's all-reduce "
        f"({servers['origin']})."
    )


def _prediction(table):
    errors = _percent(table.loc[table["use"] == "unseen", "error"]).abs()
    return (
        f"`predict` is off by {errors.median():.1f}% in the median and by {errors.max():.0f}% at worst, "
        f"on {len(errors)} emulated clusters that it was not fitted on."
    )
