"""Fit the step-time model on runs of a few hosts, and hold it against larger runs that it has not seen."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from bench.predict.calibration import Calibration
from bench.predict.predictor import Predictor
from bench.predict.profiles import known_profile, recorded_profile
from bench.predict.step_time import Cluster, Constants, Profile, Strategy, step_seconds
from bench.report.plots import colour_of, plain_ticks, saved_figure
from bench.report.runs import Repeats, Run, by_config
from bench.report.table import Row, Table
from bench.studies.outcome import Claim, Outcome, all_agree

MOST_HOSTS_FITTED = 4
_LEAST_CONFIGURATIONS, _MEDIAN_ERROR, _WORST_ERROR = 20, 0.05, 0.15
# BytePS's gains over Horovod, with 8 V100s a node at batch 64 on 20 Gbit/s TCP; and a guess at their speed.
_PUBLISHED = {"resnet50": (0.44, 350), "vgg16": (1.00, 220)}
_THEIR_CLUSTER = Cluster(8, 8, 20e9 / 8, 50e-6, 1200e9 / 8)
_KEY = (
    "The error is predicted over emulated, less 1. The published gains name no node count: we assume 8, with "
    "as many server hosts. The last column is the share of the link at which our ring would give that gain."
)
_FORMATS = {"Mbit/s": "g", "latency ms": "g", "error": "+.1%"}
_FORMATS |= dict.fromkeys(("compute ms", "step ms", "predicted ms"), ",.0f")
_FORMATS |= dict.fromkeys(("published gain", "predicted gain, extrapolated", "ring's share"), ".0%")


@dataclass(frozen=True)
class _Case:
    repeats: Repeats
    profile: Profile
    cluster: Cluster
    strategy: Strategy

    @property
    def seconds(self) -> float:
        return self.repeats.median("step_seconds")

    def error(self, constants: Constants) -> float:
        return step_seconds(self.profile, self.cluster, self.strategy, constants) / self.seconds - 1


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    variants = [variant for variant in by_config(runs) if variant.timed]
    one_rank = {v.first["model"]: v for v in variants if v.first.ranks == 1}
    emulated = [v for v in variants if v.first.hosts > 1 and v.first.record.links]
    cases = [_case(v, one_rank.get(v.first["model"])) for v in emulated]
    fitted = [case for case in cases if case.repeats.first.hosts <= MOST_HOSTS_FITTED]
    unseen = [case for case in cases if case.repeats.first.hosts > MOST_HOSTS_FITTED]
    if not fitted or not unseen:
        text = f"there are emulated runs of up to {MOST_HOSTS_FITTED} hosts, and of more"
        return Outcome({}, [Claim(text, False)])
    calibration = _validated(_fit(fitted), unseen)
    calibration.write(folder / "calibration.json")
    _plot(fitted, unseen, calibration.constants, folder / "prediction.png")
    rows = [_row(case, calibration.constants) for case in (*fitted, *unseen)]
    typical, worst = calibration.median_error, calibration.worst_error
    claims = [
        all_agree(runs),
        Claim(f"{len(unseen)} configurations were not fitted on", len(unseen) >= _LEAST_CONFIGURATIONS),
        Claim(f"their median error is at most 5%: {typical:.1%}", typical <= _MEDIAN_ERROR),
        Claim(f"their worst error is at most 15%: {worst:.1%}", worst <= _WORST_ERROR),
    ]
    gains = Table(_published_gains(calibration), _FORMATS)
    return Outcome({"prediction": Table(rows, _FORMATS), "published_gains": gains}, claims, [_KEY])


def _case(variant: Repeats, one_rank: Repeats | None) -> _Case:
    """Only what was known before the run: its settings, the timeline it was given, and one rank's update."""
    run, config = variant.first, variant.first.config
    update = one_rank.phases["optimizer"] if one_rank else 0
    profile = replace(recorded_profile(run.folder, run.record), update_seconds=update)
    nodes, link = len(config.ranks_per_node), run.record.links[0]
    cluster = Cluster(nodes, config.ranks_per_node[0], link.bits_per_second / 8, 2 * link.delay)
    bucket_mb, colocate = config.backend.bucket_mb, config.backend.colocate
    strategy = Strategy(run["backend"], bucket_mb, run.hosts - nodes, colocate, config.accumulate)
    return _Case(variant, profile, cluster, strategy)


def _fit(cases: Sequence[_Case]) -> Constants:
    from scipy.optimize import least_squares

    start = np.array(dataclasses.astuple(Constants()))
    most = [1 / value if name.endswith("share") else np.inf for name, value in vars(Constants()).items()]

    def residuals(factors: np.ndarray) -> list[float]:
        # A faint pull towards the start settles any constant that these runs say nothing of.
        return [*(case.error(Constants(*factors * start)) for case in cases), *(0.003 * (factors - 1))]

    fit = least_squares(residuals, np.ones(len(start)), bounds=(0.01, most))
    return Constants(*(float(f"{value:.3g}") for value in fit.x * start))


def _validated(constants: Constants, cases: Sequence[_Case]) -> Calibration:
    errors = [abs(case.error(constants)) for case in cases]
    rates = [8 * case.cluster.bytes_per_second for case in cases]
    return Calibration(
        constants,
        origin=cases[0].repeats.first.record.origin,
        configurations=len(cases),
        median_error=round(median(errors), 4),
        worst_error=round(max(errors), 4),
        backends=sorted({case.strategy.backend for case in cases}),
        most_hosts=max(case.repeats.first.hosts for case in cases),
        most_ranks_per_node=max(case.cluster.ranks_per_node for case in cases),
        bits_per_second=(min(rates), max(rates)),
        longest_latency=max(case.cluster.latency for case in cases),
    )


def _row(case: _Case, constants: Constants) -> dict[str, object]:
    run, error = case.repeats.first, case.error(constants)
    return {
        "use": "fitted" if run.hosts <= MOST_HOSTS_FITTED else "unseen",
        "model": run["model"],
        "backend": run["backend"],
        "hosts": run.hosts,
        "ranks": run.ranks,
        "Mbit/s": case.cluster.bytes_per_second * 8e-6,
        "latency ms": 1000 * case.cluster.latency,
        "verdict": case.repeats.verdict,
        "compute ms": 1000 * case.profile.compute_seconds(case.strategy.accumulate),
        "step ms": 1000 * case.seconds,
        "predicted ms": 1000 * case.seconds * (1 + error),
        "error": error,
        "origin": run.origin,
    }


def _published_gains(calibration: Calibration) -> Iterator[Row]:
    def gain(profile: Profile, ring_share: float) -> float:
        changed = replace(calibration, constants=replace(calibration.constants, ring_share=ring_share))
        strategies = Strategy("bucketed"), Strategy("byteps", server_hosts=_THEIR_CLUSTER.nodes)
        predictor = Predictor(profile, changed, server_cost=0)
        ring, servers = (predictor.tuned(_THEIR_CLUSTER, strategy).seconds for strategy in strategies)
        return ring / servers - 1

    for model, (published, speed) in _PUBLISHED.items():
        profile = known_profile(model, None, 64, speed)
        share = min(range(5, 101), key=lambda percent: abs(gain(profile, percent / 100) - published))
        yield {
            "model": model,
            "samples/s, assumed": speed,
            "published gain": published,
            "predicted gain, extrapolated": gain(profile, calibration.constants.ring_share),
            "ring's share": share / 100,
        }


def _plot(fitted: Sequence[_Case], unseen: Sequence[_Case], constants: Constants, path: Path) -> None:
    with saved_figure(path, 8, 4.5) as figure:
        axes = figure.subplots()
        for limit, shade in ((_WORST_ERROR, "0.95"), (_MEDIAN_ERROR, "0.87")):
            axes.axhspan(-100 * limit, 100 * limit, color=shade, zorder=0)
        for number, backend in enumerate(sorted({case.strategy.backend for case in (*fitted, *unseen)})):
            for cases, fill in ((fitted, "none"), (unseen, "full")):
                points = [case for case in cases if case.strategy.backend == backend]
                axes.plot(
                    [case.repeats.first.hosts + 0.08 * (number - 2) for case in points],
                    [100 * case.error(constants) for case in points],
                    "o",
                    fillstyle=fill,
                    color=colour_of(backend),
                    label=backend if fill == "full" else None,
                )
        title = f"Fitted (hollow) and unseen (filled) configurations, {unseen[0].repeats.first.origin}"
        axes.set(xlabel="hosts", ylabel="error of the predicted step time, %", title=title)
        plain_ticks(axes.xaxis)
        axes.legend(fontsize="small", ncols=3)
