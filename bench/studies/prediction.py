"""Fit the step-time model on runs of a few hosts, and hold it against larger runs that it has not seen."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from bench.predict.advice import Adviser
from bench.predict.calibration import Calibration
from bench.predict.profiles import known_work, recorded_work
from bench.predict.step_time import Choice, Cluster, Constants, Work, step_seconds
from bench.report.plots import colour_of, figure_at, plain_ticks
from bench.report.runs import Launches, Run, by_config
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


@dataclass(frozen=True)
class _Case:
    launches: Launches
    work: Work
    cluster: Cluster
    choice: Choice

    @property
    def seconds(self) -> float:
        return median(self.launches.figures("step_seconds"))

    def error(self, constants: Constants) -> float:
        return step_seconds(self.work, self.cluster, self.choice, constants) / self.seconds - 1


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    variants = [variant for variant in by_config(runs) if variant.timed]
    alone = {v.first["model"]: v for v in variants if v.first.record.world_size == 1}
    cases = [
        _case(v, alone.get(v.first["model"])) for v in variants if v.first.hosts > 1 and v.first.record.links
    ]
    fitted = [case for case in cases if case.launches.first.hosts <= MOST_HOSTS_FITTED]
    unseen = [case for case in cases if case.launches.first.hosts > MOST_HOSTS_FITTED]
    if not fitted or not unseen:
        return Outcome(
            {}, [Claim(f"there are emulated runs of up to {MOST_HOSTS_FITTED} hosts, and of more", False)]
        )
    calibration = _validated(_fit(fitted), unseen)
    calibration.write(folder / "calibration.json")
    _plot(fitted, unseen, calibration.constants, folder / "prediction.png")
    rows = [
        _row(case, use, calibration.constants)
        for use, own in (("fitted", fitted), ("unseen", unseen))
        for case in own
    ]
    claims = [
        all_agree(runs),
        Claim(f"{len(unseen)} configurations were not fitted on", len(unseen) >= _LEAST_CONFIGURATIONS),
        Claim(
            f"their median error is at most 5%: {calibration.median_error:.1%}",
            calibration.median_error <= _MEDIAN_ERROR,
        ),
        Claim(
            f"their worst error is at most 15%: {calibration.worst_error:.1%}",
            calibration.worst_error <= _WORST_ERROR,
        ),
    ]
    return Outcome(
        {"prediction": pd.DataFrame(rows), "published_gains": _beside_published(calibration)}, claims, [_KEY]
    )


def _case(variant: Launches, alone: Launches | None) -> _Case:
    """Only what was known before the run: its settings, the timeline it was given, and one rank's update."""
    run, config = variant.first, variant.first.config
    work = replace(
        recorded_work(run.folder, run.record), update_seconds=alone.phases["optimizer"] if alone else 0
    )
    nodes, link = len(config.ranks_per_node), run.record.links[0]
    cluster = Cluster(nodes, config.ranks_per_node[0], link.bits_per_second / 8, 2 * link.delay)
    choice = Choice(
        run["backend"],
        config.backend.bucket_mb,
        run.hosts - nodes,
        config.backend.colocate,
        config.accumulate,
    )
    return _Case(variant, work, cluster, choice)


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
        origin=cases[0].launches.first.record.origin,
        configurations=len(cases),
        median_error=round(median(errors), 4),
        worst_error=round(max(errors), 4),
        backends=sorted({case.choice.backend for case in cases}),
        most_hosts=max(case.launches.first.hosts for case in cases),
        most_ranks_per_node=max(case.cluster.ranks_per_node for case in cases),
        bits_per_second=(min(rates), max(rates)),
        longest_latency=max(case.cluster.latency for case in cases),
    )


def _row(case: _Case, use: str, constants: Constants) -> dict[str, object]:
    run, error = case.launches.first, case.error(constants)
    return {
        "use": use,
        "model": run["model"],
        "backend": run["backend"],
        "hosts": run.hosts,
        "ranks": run.record.world_size,
        "Mbit/s": f"{case.cluster.bytes_per_second * 8e-6:g}",
        "latency ms": f"{1000 * case.cluster.latency:g}",
        "verdict": case.launches.verdict,
        "compute ms": f"{1000 * case.work.alone(case.choice.accumulate):,.0f}",
        "step ms": f"{1000 * case.seconds:,.0f}",
        "predicted ms": f"{1000 * case.seconds * (1 + error):,.0f}",
        "error": f"{error:+.1%}",
        "origin": run.origin,
    }


def _beside_published(calibration: Calibration) -> pd.DataFrame:
    def gain(work: Work, ring_share: float) -> float:
        own = replace(calibration, constants=replace(calibration.constants, ring_share=ring_share))
        choices = Choice("bucketed"), Choice("byteps", server_hosts=_THEIR_CLUSTER.nodes)
        ring, servers = (Adviser(work, own, 0).tuned(_THEIR_CLUSTER, choice).seconds for choice in choices)
        return ring / servers - 1

    rows = []
    for model, (published, speed) in _PUBLISHED.items():
        work = known_work(model, None, 64, speed)
        share = min(range(5, 101), key=lambda percent: abs(gain(work, percent / 100) - published))
        rows.append(
            {
                "model": model,
                "samples/s, assumed": speed,
                "published gain": f"{published:.0%}",
                "predicted gain, extrapolated": f"{gain(work, calibration.constants.ring_share):.0%}",
                "ring's share": f"{share}%",
            }
        )
    return pd.DataFrame(rows)


def _plot(fitted: Sequence[_Case], unseen: Sequence[_Case], constants: Constants, path: Path) -> None:
    with figure_at(path, 8, 4.5) as figure:
        axes = figure.subplots()
        for limit, shade in ((_WORST_ERROR, "0.95"), (_MEDIAN_ERROR, "0.87")):
            axes.axhspan(-100 * limit, 100 * limit, color=shade, zorder=0)
        for number, backend in enumerate(sorted({case.choice.backend for case in (*fitted, *unseen)})):
            for cases, fill in ((fitted, "none"), (unseen, "full")):
                own = [case for case in cases if case.choice.backend == backend]
                axes.plot(
                    [case.launches.first.hosts + 0.08 * (number - 2) for case in own],
                    [100 * case.error(constants) for case in own],
                    "o",
                    fillstyle=fill,
                    color=colour_of(backend),
                    label=backend if fill == "full" else None,
                )
        title = f"Fitted (hollow) and unseen (filled) configurations, {unseen[0].launches.first.origin}"
        axes.set(xlabel="hosts", ylabel="error of the predicted step time, %", title=title)
        plain_ticks(axes.xaxis)
        axes.legend(fontsize="small", ncols=3)
