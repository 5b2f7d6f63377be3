"""What the command `network` prints and draws: the hosts that stand out, two tables, and the matrices."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.errors import listed, plural
from bench.records import Outlier
from bench.records.network import NetworkRecord
from bench.report import plots
from bench.report.table import Table, format_speed, one_line

_ASPECTS = {"link": "bandwidth", "latency": "latency", "compute": "compute"}
_VERBS = {"send": "sends", "receive": "receives", "both": "sends and receives"}
_MOST_HOSTS_LABELLED = 16


def describe_outlier(outlier: Outlier) -> str:
    who = f"{one_line(outlier.name)} (host {outlier.host})"
    if outlier.what == "link":
        return f"{who} {_VERBS[outlier.direction or 'both']} at {outlier.ratio:.2f} of the median bandwidth."
    if outlier.what == "latency":
        milliseconds = 1000 * (outlier.seconds or 0)
        return f"{who} has a latency of {milliseconds:.3g} ms, {outlier.ratio:,.1f} times the median."
    return f"Rank {outlier.rank} on {who} computes at {outlier.ratio:.2f} of the median speed."


def conclusions(record: NetworkRecord) -> Iterator[str]:
    """Yield a sentence for each host that stands out, and for what was found sound or could not be judged."""
    yield from map(describe_outlier, record.outliers)
    settled = {*record.unchecked, *(outlier.what for outlier in record.outliers)}
    if any(outlier.what == "latency" for outlier in record.outliers) and "link" not in settled:
        settled.add("link")
        yield "No other host stands out in bandwidth. A delay can lower that too, so mend it and test again."
    sound = [aspect for what, aspect in _ASPECTS.items() if what not in settled]
    if sound:
        yield f"No host stands out in {' or '.join(sound)}."
    for reason in dict.fromkeys(record.unchecked.values()):
        aspects = listed(_ASPECTS[what] for what, why in record.unchecked.items() if why == reason)
        yield f"{aspects.capitalize()} can't be judged: {reason}."
    if record.wrong:
        yield f"The collectives returned {plural(record.wrong, 'wrong element')}. Do not train here."
    else:
        yield "The collectives returned no wrong element."
    yield from record.notes


def hosts_table(record: NetworkRecord) -> Table:
    unit, per_unit = _unit_of_rates(record)
    compute, per_compute = ("paced samples/s", 1) if record.config["paced"] else ("GFLOP/s", 1e9)
    send, receive, slowest = f"send {unit}", f"receive {unit}", f"slowest rank's {compute}"
    outliers = {host.host: {o.what for o in record.outliers if o.host == host.host} for host in record.hosts}
    rows = (
        {
            "host": host.host,
            "name": host.name,
            "ranks": host.ranks,
            send: host.send_bits_per_second and host.send_bits_per_second / per_unit,
            receive: host.receive_bits_per_second and host.receive_bits_per_second / per_unit,
            "latency ms": host.latency and 1000 * host.latency,
            slowest: min(host.compute) / per_compute if host.compute else None,
            "stands out in": ", ".join(sorted(outliers[host.host])) or None,
        }
        for host in record.hosts
    )
    formats = {"latency ms": ".3f"} | dict.fromkeys((send, receive, slowest), format_speed)
    return Table(rows, formats).without_empty_columns()


def collectives_table(record: NetworkRecord) -> Table:
    unit, per_unit = ("GB/s", 1e9) if max(row.busbw for row in record.collectives) > 1e9 else ("MB/s", 1e6)
    rows = (
        {
            "collective": row.collective,
            "bytes": row.bytes,
            "time ms": 1000 * row.seconds,
            f"algbw {unit}": row.algbw / per_unit,
            f"busbw {unit}": row.busbw / per_unit,
            "wrong": row.wrong,
        }
        for row in record.collectives
    )
    return Table(rows, {"bytes": ",d", "time ms": ",.3f", f"algbw {unit}": ",.2f", f"busbw {unit}": ",.2f"})


def draw_matrices(record: NetworkRecord, path: Path) -> None:
    """Draw the bandwidth and the latency between every pair of hosts, and mark those that stand out."""
    import seaborn as sns

    unit, per_unit = _unit_of_rates(record)
    panels = {
        f"Bandwidth, {unit}": (np.array(record.links.bits_per_second, dtype=float) / per_unit, "Blues_r"),
        "Latency, ms": (np.array(record.links.latency, dtype=float) * 1000, "Blues"),
    }
    is_small = len(record.hosts) <= _MOST_HOSTS_LABELLED
    named = {outlier.host for outlier in record.outliers}
    names = [plots.shorten(host.name, 20) + " (!)" * (host.host in named) for host in record.hosts]
    labels = dict.fromkeys(["xticklabels", "yticklabels"], names if is_small else "auto")
    side = 3.5 + 0.3 * min(len(record.hosts), _MOST_HOSTS_LABELLED)
    with plots.saved_figure(path, 2.2 * side, side) as figure:
        for axes, (title, (values, palette)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            top = np.nanmax(values)
            # From zero, and for latency up to 1 ms at least, so that noise does not look like a fault.
            shades = {"cmap": palette, "vmin": 0, "vmax": max(1, top)}
            figures = {"fmt": ".0f" if top >= 20 else ".2f", "annot_kws": {"fontsize": "x-small"}}
            sns.heatmap(values, annot=is_small, square=True, ax=axes, **shades, **figures, **labels)
            axes.set(title=f"{title} ({record.origin}, {record.transport})", xlabel="to", ylabel="from")
            axes.tick_params(axis="y", labelrotation=0)
            axes.grid(False)


def _unit_of_rates(record: NetworkRecord) -> tuple[str, float]:
    """Return the unit that suits the hosts' rates, and its bits a second."""
    most = max(host.send_bits_per_second or 0 for host in record.hosts)
    return ("Gbit/s", 1e9) if most >= 2e9 else ("Mbit/s", 1e6)
