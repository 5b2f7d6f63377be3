"""The keys of `predict`, and the work and the clusters that they describe."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench import records
from bench.config.links import canonical, delay_of, rate_of
from bench.config.schema import key
from bench.config.script import script_name
from bench.errors import BadInput, plural
from bench.predict.cluster import Cluster, Fabric
from bench.predict.network_tests import MeasuredNetwork
from bench.predict.profiles import OPTIMIZER_COPIES, Profile, recorded_profile

NODES = [2**power for power in range(1, 11)]  # the sizes that are always predicted
EMULATE_IT = "Emulate such a method instead, with launcher=emulated paced=true and target_accuracy."
RDMA_LATENCY = "5us"
_LEAST_LOADING = 0.05  # of a step's compute, for `data` to be counted apart
_MOST_LINKS, _FASTEST = 8, "10000gbit"
# With any other value of these keys, a run needs the whole gradient before any update.
_MAY_CROSS = {"reduction": ("native", "ordered", "unordered"), "statistics": ("needed",)}
DATA_KEYS = ("dataset=", "dataset.", "data_dir=")  # how a run's keys for its data begin


@dataclass(frozen=True)
class PredictConfig:
    """The keys of `predict`."""

    link: str | None = key(None, "each host's rate, such as 10gbit; or several, as in 10gbit,100gbit")
    fabric: str | None = key(None, "tcp, or emulated after an emulated run", choices=tuple(map(str, Fabric)))
    latency: str = key("50us", "one way between two hosts: half a ping; 5us with fabric=rdma")
    gpus: int = key(1, "ranks on each node", least=1, most=128)
    node_link: str = key("100gbit", "the rate between a node's GPUs; node_speed makes it needless")
    nodes: int | None = key(None, "advise on this many; or the most that pay", least=2, most=1024)
    model: str | None = key(None, "in place of a run: a name of ours or torchvision's, payload, or custom")
    mb: float | None = key(None, "megabytes of gradient in payload", least=1e-5, most=10**6)
    input: list[int] | None = key(None, "the shape of one sample, such as [3,224,224], or [2048] tokens")
    speed: float | None = key(None, "one lone rank's samples a second at this batch", least=1e-6, most=1e12)
    node_speed: float | None = key(None, "a node's samples a second at this batch", least=1e-6, most=1e12)
    batch_size: int | None = key(None, "samples in a micro-batch; the run's, or 32", least=1, most=2**24)
    accumulate: int | None = key(None, "micro-batches a rank and step; the run's, or 1", least=1, most=2**16)
    optimizer: str | None = key(None, "for the memory; the run's, or adamw", choices=tuple(OPTIMIZER_COPIES))
    memory_gb: float | None = key(
        None, "a rank's room for weights, gradients and optimizer; past it, shard", least=1e-6, most=10**6
    )
    cross_barrier: bool = key(True, "whether bucketed and byteps may; false with a gradient scaler")
    clip: float | None = key(None, "the norm that you clip the gradient to, if any; the run's", least=1e-30)
    measured: str | None = key(None, "runs, a CSV of step times, network.json, or nccl-tests' output")
    at: str | None = key(None, "a CSV of the nodes, ranks and batch_size to predict")
    server_cost: float = key(1.0, "of a host that only serves, in nodes", least=0, most=1000)
    pays: float = key(0.5, "nodes stop paying below this share of one node's efficiency", least=0.01, most=1)
    target: float = key(0.9, "the efficiency for which accumulation is advised", least=0.01, most=1)
    calibration: str | None = key(None, "the calibration.json of your own experiment=prediction")
    grid: bool = key(False, "also print every backend at every size")
    out: str | None = key(None, "also write the predictions to this CSV file")


@dataclass(frozen=True)
class Work:
    """What is to be trained, as the keys and any run describe it."""

    name: str
    profile: Profile
    accumulate: int = 1
    is_emulated: bool = False
    needs_barrier: bool = False
    cautions: tuple[str, ...] = ()
    clips: bool = False
    reduction: str = "native"
    assumes_rows: bool = False  # of its sparse gradients, since there was no data to count them in


def is_beyond_the_model(backend: Mapping[str, Any]) -> bool:
    """Return whether a config's `backend` section is of a method whose exchange no formula here describes."""
    return records.backend_kind(backend) == "topk" or records.may_drift(backend)


def work_of_run(settings: PredictConfig, path: Path) -> Work:
    """Return the work of a recorded run, with cautions where its speed is a poor guide."""
    folder = path.parent if path.name == records.RECORD else path
    if not (folder / records.RECORD).exists():
        raise BadInput(f"{folder} holds no {records.RECORD}. Give the folder of one run.")
    record = records.read_record(folder)
    if is_beyond_the_model(record.config["backend"]):
        raise BadInput(
            f"{folder} is a run of backend={record.config['backend']['name']}, which predict does not model. "
            f"{EMULATE_IT} For the other backends, give a run under ddp."
        )
    profile, config = recorded_profile(folder, record), record.config
    samples = profile.timeline.samples
    batch_size, cautions = settings.batch_size or samples, []
    if record.finding:
        cautions.append(f"That run's verdict was different: {record.finding.message}")
    takes_its_speed = not (settings.speed or settings.node_speed)
    if takes_its_speed and record.environment["crowded"]:
        cautions.append("That run had more ranks than cores, so it was slow. Record one rank, or give speed.")
    elif takes_its_speed and batch_size != samples:
        cautions.append(
            f"That run had batch_size={samples}, and its passes were scaled in proportion, which real ones "
            f"seldom follow. Record batch_size={batch_size}, or give speed."
        )
    of_global_batch = -(-(config["global_batch"] or 0) // (config["batch_size"] * record.world_size))
    passes = record.loop.passes if record.loop else of_global_batch or config["accumulate"]
    accumulate = settings.accumulate or passes
    name = config["model"]["name"]
    if record.loop:
        name = script_name(config["script"])
        cautions += _cautions_for_script(settings, record.loop)
    loading, in_timeline = _loading_seconds(folder, record)
    if loading >= _LEAST_LOADING * profile.compute_seconds(passes):
        spent = f"That run spent {1000 * loading:,.1f} ms a step in `data`, such as its loader."
        if takes_its_speed:
            profile = profile.with_loading(max(0, loading - in_timeline) / passes)
            cautions.append(f"{spent} These predictions count as much for each sample.")
        else:
            cautions.append(f"{spent} These predictions count it only if the given speed does.")
    may_cross = all(config[key] in values for key, values in _MAY_CROSS.items())
    return Work(
        name,
        profile.with_batch(batch_size),
        accumulate,
        is_emulated=record.origin == "emulated",
        needs_barrier=config["autocast"] == "float16" or not may_cross,
        cautions=tuple(cautions),
        clips=bool(config["clip"]),
        reduction=config["reduction"] if config["reduction"] in ("ordered", "unordered") else "native",
    )


def _loading_seconds(folder: Path, record: records.Record) -> tuple[float, float]:
    """Return a step's mean seconds in `data`, and how many of them the run's timeline has already.

    A paced run's timeline is only its pace. Any other has the median, which leaves out a loader's stalls.
    """
    usual = record.phases["data"]["p50"]
    try:
        steps = records.read_steps(folder)
        timed = steps["data"][steps["timed"] == 1]
        mean = float(timed.mean()) if len(timed) else usual
    except records.READ_ERRORS:
        mean = usual
    return mean, 0 if record.config["paced"] else usual


def _cautions_for_script(settings: PredictConfig, loop: records.ScriptLoop) -> Iterator[str]:
    """Yield where the modelled step may differ from the script's own."""
    if loop.strategy not in ("DDP", "parallelize", "none"):
        yield (
            f"That script exchanges by its own strategy ({loop.strategy}), which its passes may have waited "
            "for. These predictions are for Lockstep's backends in its place."
        )
    if loop.exchanges > 1:
        yield f"That script exchanges {loop.exchanges} times a step. This predicts one, as with no_sync()."
    if settings.cross_barrier and not settings.clip:
        yield "If the script clips, add clip=NORM. If it has a gradient scaler, add cross_barrier=false."


def at_the_given_speed(settings: PredictConfig, work: Work, gpus: int) -> tuple[Profile, float]:
    """Return the profile at `speed` or `node_speed`, and a rank's speed in a node over its speed alone."""
    profile = work.profile
    if settings.optimizer:
        profile = replace(profile, optimizer_copies=OPTIMIZER_COPIES[settings.optimizer])
    if not settings.node_speed:
        return profile.at(settings.speed, work.accumulate) if settings.speed else profile, 1
    in_node = settings.node_speed / gpus
    if settings.speed and not 0.25 <= in_node / settings.speed <= 1.25:
        raise BadInput(
            f"node_speed={settings.node_speed:g} is {settings.node_speed / settings.speed:.3g} times speed, "
            f"on {plural(gpus, 'rank')}. Give the speed of all a node's ranks together, "
            "and their number as gpus."
        )
    profile = replace(profile.at(in_node, work.accumulate), is_of_a_node=True)
    return profile, in_node / (settings.speed or in_node)


def networks_for(
    settings: PredictConfig, work: Work, measured: MeasuredNetwork | None, gpus: int
) -> dict[str, Cluster]:
    """Return a cluster of one node for the measured network and for each `link`, by name."""
    is_emulated = measured.is_emulated if measured else work.is_emulated or bool(settings.calibration)
    fabric = Fabric(settings.fabric or (Fabric.EMULATED if is_emulated else Fabric.TCP))
    latency = delay_of(f"latency={settings.latency}", settings.latency)
    within = rate_of(f"node_link={settings.node_link}", settings.node_link, _FASTEST) / 8
    if settings.node_speed:  # which includes the exchange within a node
        within = math.inf
    elif measured and measured.nodes == 1:
        within = measured.bytes_per_second
    node = Cluster(1, gpus, 0, latency, within, fabric, "gloo" if fabric == Fabric.EMULATED else "nccl")
    networks = {}
    if measured and measured.nodes > 1:
        networks["the measured network"] = replace(
            node,
            bytes_per_second=measured.bytes_per_second,
            latency=measured.latency or latency,
            # With several ranks a node, their own exchange was in the measurement too.
            bytes_per_second_within=math.inf if measured.ranks > measured.nodes else within,
            transport=measured.transport,
            is_measured=True,
        )
    named = f"link={settings.link}"
    links = [link.strip() for link in (settings.link or "").strip("[]").split(",") if link.strip()]
    has_decimal_comma = re.search(r"(?<![^\[,]) *\d+,\d", settings.link or "")
    if len(links) > _MOST_LINKS or has_decimal_comma:
        raise BadInput(f"{named}: give up to {_MOST_LINKS} rates with units, as in 2.5gbit,10gbit.")
    for link in links:
        networks[canonical("link", link)] = replace(node, bytes_per_second=rate_of(named, link, _FASTEST) / 8)
    if not networks:
        why = [*measured.doubts, "A test of one node says nothing of the network:"] if measured else []
        raise BadInput(" ".join([*why, "predict needs the hosts' rate. Add link=10gbit, for example."]))
    return networks
