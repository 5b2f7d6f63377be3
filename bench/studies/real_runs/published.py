"""Fit `predict`'s constants on published runs of real GPU clusters, and measure their error.

The error is honest because each source is predicted by a fit that left it out. `make tables` writes the
calibration to bench/predict/on_gpus.json, and quotes the tables in docs/predicting.md.

Speeds are samples a second. A gradient's megabytes are our own figure, for float32.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median, quantiles
from typing import NamedTuple

from bench.errors import listed
from bench.predict.advice import advise
from bench.predict.calibration import COVERAGE, Calibration, Case, Scatter, Shortfall, fitted, is_covered
from bench.predict.cluster import Cluster, Constants, Fabric, Strategy
from bench.predict.profiles import Profile, known_profile
from bench.predict.settings import RDMA_LATENCY, PredictConfig, Work, at_the_given_speed, networks_for
from bench.predict.step_time import LinkCosts
from bench.report.runs import group_by
from bench.report.statistics import Estimate
from bench.report.table import Row, Table

_START = Constants(
    ring_share=0.9, hop_bytes=0, server_bytes=0, tcp_seconds_per_byte=1e-10, interference=0.5, straggling=0.02
)
_FITTED = ("tcp_seconds_per_byte", "interference", "straggling")
_PULL = 0.03  # of the fit towards its start
# It is not fitted. "Amazon EC2 instance network bandwidth" gives 5 Gbit/s as the limit of one TCP flow
# between instances outside a placement group.
_TCP_FLOW = 5e9 / 8
_MEGABYTES = {
    "inception_v3": 95.3,
    "resnet18": 44.7,
    "resnet50": 102.2,
    "resnet101": 178.2,
    "resnet152": 240.8,
    "vgg16": 553.4,
    "bert_base": 438.0,
}
BADLY = 0.8  # a run scales badly below this efficiency
# docs/performance.md of bytedance/byteps: its gain over Horovod. With the speed that we assume of a V100.
_BYTEPS_GAINS = {"resnet50": (0.44, 350), "vgg16": (1.00, 220)}
# A model, its batch size, and its speeds: on one GPU, on one node, and by the number of nodes.
Series = tuple[str, int, float | None, float | None, dict[int, float]]


class Testbed(NamedTuple):
    """A cluster on which a source measured its runs."""

    source: str
    gpus: int  # in a node
    link: str
    fabric: str
    backend: str = "ddp"


_FITTED_ON: dict[Testbed, list[Series]] = {
    # README.md of horovod/horovod at 849ef0a: Pascal GPUs.
    Testbed("Horovod", 4, "25gbit", "tcp"): [
        ("inception_v3", 64, 134.4, None, {4: 1990.7}),
        ("resnet101", 64, 119.4, None, {4: 1685.1}),
        ("vgg16", 64, 130.9, None, {4: 1308.7}),
    ],
    Testbed("Horovod", 4, "25gbit", "rdma"): [
        ("inception_v3", 64, 134.4, None, {4: 2022.6}),
        ("resnet101", 64, 119.4, None, {4: 1746.2}),
        ("vgg16", 64, 130.9, None, {4: 1787.4}),
    ],
    Testbed("Horovod", 4, "40gbit", "tcp"): [
        ("inception_v3", 64, 148.8, None, {16: 7932.1}),
        ("resnet101", 64, 136.0, None, {16: 7741.6}),
        ("vgg16", 64, 149.6, None, {16: 6084.2}),
    ],
    # site/en/r1/guide/performance/benchmarks.md of tensorflow/docs: K80s, with a parameter server on each
    # node. It states no link, so this is the instance type's nominal rate.
    Testbed("TensorFlow", 8, "10gbit", "tcp", backend="byteps"): [
        ("resnet50", 64, 52.4, 378, {2: 751, 4: 1388, 8: 2744}),
        ("resnet50", 32, 48.4, 333, {2: 667, 4: 1180, 8: 2315}),
        ("resnet152", 32, 19.4, 146, {8: 981}),
    ],
    # The pages of Oneflow-Inc/DLPerf on NVIDIA's PyTorch examples, at c89430b: V100s on InfiniBand.
    Testbed("DLPerf", 8, "100gbit", "rdma"): [
        ("resnet50", 128, 367.29, 2887.65, {2: 5716.79, 4: 10917.09}),
        ("resnet50", 256, 802.9, 6154.66, {2: 11991.94, 4: 22551.16}),
        ("bert_base", 64, 444.51, 3251.7, {2: 4936.92, 4: 9331.72}),
    ],
}
# Every complete column of DLPerf's reports/dlperf_benchmark_test_report_v1.md at 28c5854: OneFlow,
# TensorFlow 1, MXNet, PyTorch, PaddlePaddle and TensorFlow 2. The constants are not fitted on these.
_FURTHER: dict[Testbed, list[Series]] = {
    Testbed("DLPerf's report", 8, "100gbit", "rdma"): [
        ("resnet50", 128, 384.85, 2969.45, {2: 5906.55, 4: 11711.18}),
        ("resnet50", 128, 362.44, 2721.98, {2: 5099.42, 4: 9514.64}),
        ("resnet50", 96, 389.71, 2947.72, {2: 5684.68, 4: 10419.21}),
        ("resnet50", 128, 354.40, 2719.07, {2: 5307.21, 4: 10632.33}),
        ("resnet50", 128, 352.72, 2625.38, {2: 4895.27, 4: 9348.17}),
        ("resnet50", 128, 321.80, 2458.74, {2: 4849.68, 4: 9418.44}),
        ("bert_base", 96, 149.84, 1158.51, {2: 2257.71, 4: 4455.97}),
        ("bert_base", 96, 136.97, 868.60, {2: 1631.36, 4: 3167.68}),
        ("bert_base", 64, 149.81, 1138.89, {2: 2189.30, 4: 4310.42}),
        ("bert_base", 64, 137.27, 761.22, {2: 1426.52, 4: 2736.78}),
        ("bert_base", 32, 145.21, 1042.98, {2: 1890.26, 4: 3715.08}),
        ("bert_base", 32, 106.80, 806.56, {2: 1090.20, 4: 1923.68}),
        ("bert_base", 32, 127.05, 928.03, {2: 1136.44, 4: 1895.50}),
        ("bert_base", 32, 132.64, 615.12, {2: 1116.02, 4: 2073.60}),
    ]
}


@dataclass(frozen=True)
class RealRun(Case):
    """One published step time, with the question that `predict` would be asked about it."""

    source: str
    model: str


def _profile(model: str, batch_size: int, megabytes: float | None = None) -> Profile:
    profile = known_profile(model, megabytes)
    assert profile, f"predict does not know {model}"
    return profile.with_batch(batch_size)


def runs_of(testbeds: Mapping[Testbed, list[Series]]) -> Iterator[RealRun]:
    """Yield each run as `predict model=payload mb=...` would see it, knowing no layer of the model."""
    for (source, gpus, link, fabric, backend), series in testbeds.items():
        for model, batch_size, gpu_speed, node_speed, by_nodes in series:
            settings = PredictConfig(link=link, fabric=fabric, speed=gpu_speed, node_speed=node_speed)
            if fabric == "rdma":
                settings = replace(settings, latency=RDMA_LATENCY)
            work = Work("payload", _profile("payload", batch_size, _MEGABYTES[model]))
            profile, _ = at_the_given_speed(settings, work, gpus)
            (node,) = networks_for(settings, work, None, gpus).values()
            for nodes, speed in by_nodes.items():
                seconds = nodes * gpus * batch_size / speed
                cluster = replace(node, nodes=nodes)
                yield RealRun(profile, cluster, Strategy(backend, 25), seconds, source, model)


def _calibration(runs: list[RealRun], further: list[RealRun], errors: Sequence[float] = ()) -> Calibration:
    """Fit the constants on `runs`, and the range on those and the `further` ones.

    The scatter comes from the runs that were quicker than a cluster without losses would be. RDMA's least
    share is then the largest with which the range covers each source, and also its runs that scale badly.
    """
    by_source = group_by([*runs, *further], lambda run: run.source)
    constants = fitted(_START, _FITTED, runs, _PULL)
    ideal = constants.without_losses()
    scatter = Scatter.holding(*([min(0, run.distance(ideal)) for run in own] for own in by_source)).below
    errors = errors or [run.error(constants) for run in runs]
    calibration = Calibration.of(constants, "published", runs, errors, Scatter(scatter, scatter))
    over_rdma = [run for run in (*runs, *further) if run.cluster.fabric == Fabric.RDMA]
    for twentieths in range(20, 0, -1):
        calibration = replace(calibration, shortfall=Shortfall(_TCP_FLOW, twentieths / 20))
        sources = group_by((compared(run, calibration) for run in over_rdma), lambda row: row["source"])
        groups = [*sources, *(filter(scales_badly, rows) for rows in sources)]
        if all(is_covered(list(map(_is_in_range, group))) for group in groups):
            return calibration
    raise ValueError("No share of an RDMA link explains these runs.")


def calibrated() -> tuple[Calibration, dict[str, Table]]:
    """Return the calibration that `predict` ships, and the tables of its errors."""
    runs, further = list(runs_of(_FITTED_ON)), list(runs_of(_FURTHER))
    every = [*runs, *further]
    left_out: list[Row] = []
    for source in dict.fromkeys(run.source for run in every):
        others, further_others = ([run for run in part if run.source != source] for part in (runs, further))
        without = _calibration(others, further_others)
        left_out += [compared(run, without) for run in every if run.source == source]
    calibration = _calibration(runs, further, [row["error"] for row in left_out[: len(runs)]])
    errors = [
        summary("three sources, each left out of the fit in turn", left_out[: len(runs)]),
        summary("a further report, never fitted on", left_out[len(runs) :]),
        summary(f"those of both that scale worse than {BADLY:.0%}", list(filter(scales_badly, left_out))),
    ]
    unseen = _groups(left_out)
    ranges = [
        {"real runs": name, "number": len(rows)}
        | coverage(rows)
        | {f"{key}, its source left out": value for key, value in coverage(unseen[name]).items()}
        for name, rows in _groups([compared(run, calibration) for run in every]).items()
    ]
    shares = ("median error", "90th percentile", "perfect scaling's median error")
    formats = dict.fromkeys(("step ms", "predicted ms", "low", "high"), ",.0f")
    return calibration, {
        "constants": Table(_in_words(calibration)),
        "errors": Table(errors, dict.fromkeys(shares, ".1%")),
        "ranges": Table(ranges, dict.fromkeys(list(ranges[0])[2:], ".0%")),
        "unknowns": Table(_unknowns(calibration)),
        "gains": Table(_gains(calibration), dict.fromkeys(("published gain", "predicted gain"), ".0%")),
        "runs": Table(left_out, formats | dict.fromkeys(("error", "perfect scaling's error"), "+.1%")),
    }


def _groups(rows: list[Row]) -> dict[str, list[Row]]:
    """Return the compared runs of each source, of all, and of those that scale badly or do not."""
    return {own[0]["source"]: own for own in group_by(rows, lambda row: row["source"])} | {
        "all": rows,
        f"those that scale worse than {BADLY:.0%}": [row for row in rows if scales_badly(row)],
        "the others": [row for row in rows if not scales_badly(row)],
    }


def scales_badly(row: Row) -> bool:
    return bool(row["perfect scaling's error"] < BADLY - 1)


def beside_real_tcp(scaling: Table) -> Table:
    """Return the scaling study's ResNet-18 on four hosts, beside `predict` of the cluster it stands for.

    The study's 24 samples a second on 400 Mbit/s are a 25th of a T4 on 10 Gbit/s.
    """
    work = Work("resnet18", _profile("resnet18", 32))
    settings = PredictConfig(link="10gbit", speed=25 * 24, nodes=4)
    predicted = {row.variant: row for row in advise(settings, work, None, [], 1).rows if row.nodes == 4}
    ideal, real = "on ideal links, emulated", "on real TCP, predicted"
    rows = []
    for row in scaling.rows:
        if (row["model"], row["nodes"], row["hosts"], row["ranks"]) == ("resnet18", 4, 4, 4):
            step = predicted[row["backend"]]
            alone = step.efficiency * step.step_ms
            low, high = alone / step.step_ms_high, alone / step.step_ms_low
            figures = {ideal: row["efficiency"], real: Estimate(step.efficiency, low, high, COVERAGE)}
            rows.append({"backend": row["backend"], "verdict": row["verdict"]} | figures)
    return Table(rows, {ideal: ".2f", real: ".2f"})


def _gains(calibration: Calibration) -> Iterator[Row]:
    """Yield the gain over a ring that BytePS's authors published for each model, and the predicted one."""
    settings = PredictConfig(link="20gbit", node_link="1200gbit")
    for model, (gain, speed) in _BYTEPS_GAINS.items():
        work = Work(model, _profile(model, 64).at(speed, 1))
        (node,) = networks_for(settings, work, None, gpus=8).values()
        ring, servers = (
            calibration.seconds(work.profile, replace(node, nodes=8), strategy)[0]
            for strategy in (Strategy("ddp", 25), Strategy("byteps", server_hosts=8))
        )
        row = {"model": model, "samples/s, assumed": speed, "published gain": gain}
        yield row | {"predicted gain": ring / servers - 1}


def _in_words(calibration: Calibration) -> list[Row]:
    """Say what each fitted constant means for a run."""
    constants = calibration.constants
    share, per_byte = constants.ring_share, constants.tcp_seconds_per_byte
    shares = [1 / (1 / share + per_byte * gbit / 8e-9) for gbit in (10, 100)]
    overheads = {
        "TCP's work in the hosts": f"a ring reaches {shares[0]:.0%} of 10 Gbit/s and {shares[1]:.0%} of 100. "
        f"Over RDMA it reaches {share:.0%}",
        "imperfect overlap": f"{constants.interference:.0%} of the time that a pass should hide is lost",
        "stragglers": f"the slowest of n nodes computes {constants.straggling:.1%} "
        "times the root of ln n longer",
    }
    return [{"overhead": overhead, "size": size} for overhead, size in overheads.items()]


def _unknowns(calibration: Calibration) -> list[Row]:
    """Say what each end of a prediction's range assumes."""

    def least(gbit: int, fabric: Fabric) -> float:
        poorest = calibration.poorest(Cluster(2, 1, gbit / 8e-9, 0, fabric=fabric))
        return LinkCosts(poorest, Strategy("ddp"), calibration.constants).bytes_per_second * 8e-9 / gbit

    tcp = listed(f"{least(gbit, Fabric.TCP):.0%} of {gbit}" for gbit in (1, 10, 100))
    assert calibration.spread, "`_calibration` gives it one"
    scatter = calibration.spread.above
    ends = {
        "what a TCP link delivers": ("its nominal rate", f"{tcp} Gbit/s"),
        "what an RDMA link delivers": ("its nominal rate", f"{least(100, Fabric.RDMA):.0%} of it"),
        "the overlap": ("all that a pass can hide is hidden", "nothing is hidden"),
        "a single run's scatter": (f"{scatter:.1%} quicker", f"{scatter:.1%} slower"),
    }
    return [{"unknown": name, "at the fast end": a, "at the slow end": b} for name, (a, b) in ends.items()]


def compared(run: RealRun, calibration: Calibration) -> Row:
    """Return a run's measured step beside its prediction and that prediction's range."""
    predicted, low, high = calibration.seconds(run.profile, run.cluster, run.strategy)
    return {
        "source": run.source,
        "model": run.model,
        "batch": run.profile.timeline.samples,
        "nodes": run.cluster.nodes,
        "GPUs": run.cluster.ranks,
        "link": f"{8e-9 * run.cluster.bytes_per_second:g}gbit {run.cluster.fabric}",
        "step ms": 1000 * run.seconds,
        "predicted ms": 1000 * predicted,
        "low": 1000 * low,
        "high": 1000 * high,
        "error": predicted / run.seconds - 1,
        # That assumes each node to be as fast as one alone, or each GPU if no node was timed.
        "perfect scaling's error": run.profile.compute_seconds() / run.seconds - 1,
    }


def summary(name: str, rows: Sequence[Row]) -> dict[str, object]:
    """Summarise the errors of compared runs, beside those of assuming perfect scaling."""
    errors = [abs(row["error"]) for row in rows]
    return {
        "real runs": name,
        "number": len(rows),
        "median error": median(errors),
        "90th percentile": quantiles(errors, n=10, method="inclusive")[-1],
        "perfect scaling's median error": median(abs(row["perfect scaling's error"]) for row in rows),
    }


def coverage(rows: Sequence[Row]) -> dict[str, float]:
    """Return the share of compared runs that their range holds, and its median width over the step."""
    return {
        "in the range": sum(map(_is_in_range, rows)) / len(rows),
        "its width": median((row["high"] - row["low"]) / row["predicted ms"] for row in rows),
    }


def _is_in_range(row: Row) -> bool:
    return bool(row["low"] <= row["step ms"] <= row["high"])
