"""This study fits the constants of the emulated links on runs of up to four hosts, and judges on more.

They are written to calibration.json, which `make tables` copies to where `predict` reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.predict.calibration import Calibration, Case, Scatter, fitted
from bench.predict.cluster import Cluster, Constants, Strategy
from bench.predict.profiles import recorded_profile
from bench.records.schema import Claim
from bench.report.columns import cells
from bench.report.plots import colour_of, plain_ticks, saved_figure
from bench.report.runs import Repeats, Run, by_config
from bench.report.table import Table
from bench.studies.outcome import Outcome, all_agree

_MOST_HOSTS_FITTED = 4
_FITTED = (
    *("ring_share", "server_share", "wrapper_share", "hop_bytes", "server_bytes"),
    *("hop_latencies", "server_latencies", "server_tail"),
)
_PULL = 0.003  # of the fit towards its start
_LEAST_CONFIGURATIONS = 20
_MEDIAN_ERROR, _WORST_ERROR = 0.05, 0.15
_KEY = "The error is predicted over emulated, less 1."
_FORMATS = {"Mbit/s": "g", "latency ms": "g", "error": "+.1%"}
_FORMATS |= dict.fromkeys(("compute ms", "step ms", "predicted ms"), ",.0f")


@dataclass(frozen=True)
class _EmulatedCase(Case):
    """A question for `predict`, with the launches that measured its answer."""

    repeats: Repeats


def prediction(runs: Sequence[Run], folder: Path) -> Outcome:
    """How well a model of the step time, fitted on a few hosts, predicts larger runs that it has not seen."""
    variants = [variant for variant in by_config(runs) if variant.timed]
    one_rank = {v.first["model"]: v for v in variants if v.first.ranks == 1}
    emulated = [v for v in variants if v.first.hosts > 1 and v.first.record.links]
    cases = [_case(v, one_rank.get(v.first["model"])) for v in emulated]
    seen = [case for case in cases if case.repeats.first.hosts <= _MOST_HOSTS_FITTED]
    unseen = [case for case in cases if case.repeats.first.hosts > _MOST_HOSTS_FITTED]
    if not seen or not unseen:
        text = f"there are emulated runs of up to {_MOST_HOSTS_FITTED} hosts, and of more"
        return Outcome({}, [Claim(text, False)])
    constants = fitted(Constants(), _FITTED, seen, _PULL)
    errors = [case.error(constants) for case in unseen]
    spread = Scatter.holding([case.distance(constants) for case in unseen])
    calibration = Calibration.of(constants, unseen[0].repeats.first.record.origin, unseen, errors, spread)
    calibration.write(folder / "calibration.json")
    _plot(seen, unseen, constants, folder / "prediction.png")
    typical, worst = calibration.median_error, calibration.worst_error
    claims = [
        all_agree(runs),
        Claim(f"{len(unseen)} configurations were not fitted on", len(unseen) >= _LEAST_CONFIGURATIONS),
        Claim(f"their median error, {typical:.1%}, is at most 5%", typical <= _MEDIAN_ERROR),
        Claim(f"their worst error, {worst:.1%}, is at most 15%", worst <= _WORST_ERROR),
    ]
    rows = [_row(case, constants) for case in (*seen, *unseen)]
    return Outcome({"prediction": Table(rows, _FORMATS)}, claims, [_KEY])


def _case(variant: Repeats, one_rank: Repeats | None) -> _EmulatedCase:
    """Ask only with what was known before the run: its settings, its timeline, and one rank's update."""
    run, config = variant.first, variant.first.config
    update = one_rank.phases["optimizer"] if one_rank else 0
    profile = replace(recorded_profile(run.folder, run.record), update_seconds=update)
    link = run.record.links[0]
    backend = config.backend
    cluster = Cluster(run.nodes, config.ranks_per_node[0], link.bits_per_second / 8, 2 * link.delay)
    crossed = bool(run.record.cross_barrier and run.record.cross_barrier.crossed)
    servers = (run.further_hosts, backend.colocate)
    strategy = Strategy(backend.name, backend.bucket_mb, *servers, config.accumulate, crossed, backend.stage)
    ordered = run.record.environment.get("ordered", False)  # an older record does not say, and was not
    strategy = replace(strategy, ordered=ordered, clips=bool(config.clip))
    return _EmulatedCase(profile, cluster, strategy, variant.median("step_seconds"), variant)


def _row(case: _EmulatedCase, constants: Constants) -> dict[str, object]:
    error = case.error(constants)
    return {
        "use": "fitted" if case.repeats.first.hosts <= _MOST_HOSTS_FITTED else "unseen",
        **cells(case.repeats, "model", "backend"),
        "barrier": "crossed" if case.strategy.cross_barrier else "kept",
        **cells(case.repeats, "hosts", "ranks"),
        "Mbit/s": case.cluster.bytes_per_second * 8e-6,
        "latency ms": 1000 * case.cluster.latency,
        "verdict": case.repeats.verdict,
        "compute ms": 1000 * case.profile.compute_seconds(case.strategy.accumulate),
        "step ms": 1000 * case.seconds,
        "predicted ms": 1000 * case.seconds * (1 + error),
        "error": error,
        **cells(case.repeats, "origin", "caution"),
    }


def _plot(seen: list[_EmulatedCase], unseen: list[_EmulatedCase], constants: Constants, path: Path) -> None:
    with saved_figure(path, 8, 4.5) as figure:
        axes = figure.subplots()
        for limit, shade in ((_WORST_ERROR, "0.92"), (_MEDIAN_ERROR, "0.82")):
            axes.axhspan(-100 * limit, 100 * limit, color=shade, zorder=0, label=f"within {limit:.0%}")
        for number, backend in enumerate(sorted({case.strategy.backend for case in (*seen, *unseen)})):
            for cases, fill in ((seen, "none"), (unseen, "full")):
                points = [case for case in cases if case.strategy.backend == backend]
                hosts = [case.repeats.first.hosts + 0.08 * (number - 2) for case in points]
                errors = [100 * case.error(constants) for case in points]
                label = backend if fill == "full" else None
                axes.plot(hosts, errors, "o", fillstyle=fill, color=colour_of(backend), label=label)
        title = f"Fitted (hollow) and unseen (filled) configurations, {unseen[0].repeats.first.origin}"
        axes.set(xlabel="hosts", ylabel="error of the predicted step time, %", title=title)
        plain_ticks(axes.xaxis)
        figure.legend(loc="outside right center", fontsize="small", frameon=False)
