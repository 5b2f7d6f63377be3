"""The keys of `predict`, and the clusters and the profile that they describe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench import records
from bench.config.schema import key
from bench.config.units import delay_of, rate_of
from bench.errors import BadInput
from bench.predict.profiles import known_profile, recorded_profile
from bench.predict.step_time import Cluster, Profile

_NODES = [2**power for power in range(1, 11)]


@dataclass(frozen=True)
class PredictConfig:
    link: str | None = key(None, "each host's rate, such as 10gbit")
    latency: str = key("50us", "one way between two hosts: half of what ping says")
    gpus: int = key(1, "ranks on each node", least=1, most=128)
    node_link: str = key("100gbit", "the rate between a node's GPUs")
    nodes: int | None = key(None, "advise on this many; by default the most that pay", least=2, most=1024)
    model: str | None = key(None, "in place of a run: convnet, resnet18, resnet50, vgg16 or payload")
    mb: float | None = key(None, "megabytes of gradient in payload", least=1e-5, most=10**6)
    speed: float | None = key(
        None, "samples a second of one rank alone, at this batch; the run's", least=1e-6, most=1e12
    )
    batch_size: int | None = key(None, "samples in a micro-batch; the run's, or 32", least=1, most=2**24)
    accumulate: int | None = key(
        None, "micro-batches for each rank and step; the run's, or 1", least=1, most=2**16
    )
    server_cost: float = key(1.0, "of a host that only serves, in nodes", least=0, most=1000)
    pays: float = key(0.5, "nodes stop paying below this share of one node's efficiency", least=0.01, most=1)
    target: float = key(0.9, "the efficiency for which accumulation is advised", least=0.01, most=1)
    calibration: str | None = key(None, "the calibration.json of your own experiment=prediction")
    out: str | None = key(None, "also write the predictions to this CSV file")


def clusters_for(settings: PredictConfig) -> list[Cluster]:
    if not settings.link:
        raise BadInput("predict needs the hosts' rate. Add link=10gbit, for example.")
    rate = rate_of(f"link={settings.link}", settings.link, "10000gbit") / 8
    within = rate_of(f"node_link={settings.node_link}", settings.node_link, "10000gbit") / 8
    latency = delay_of(f"latency={settings.latency}", settings.latency)
    sizes = sorted({*_NODES, settings.nodes or 2})
    return [Cluster(nodes, settings.gpus, rate, latency, within) for nodes in sizes]


def profile_for(settings: PredictConfig, folders: Sequence[Path]) -> tuple[Profile, int, list[str]]:
    """With the micro-batches in a step, and any cautions."""
    if len(folders) != (0 if settings.model else 1):
        raise BadInput(
            "predict starts from one run's folder, or from model=resnet50 speed=350. Give only one."
        )
    if settings.mb and settings.model != "payload":
        raise BadInput(f"mb={settings.mb:g} applies only to model=payload. Leave it out.")
    if settings.model:
        if not settings.speed:
            raise BadInput(f"model={settings.model} needs one rank's samples a second. Add speed=350, say.")
        profile = known_profile(settings.model, settings.mb, settings.batch_size or 32, settings.speed)
        return profile, settings.accumulate or 1, []
    folder = folders[0].parent if folders[0].name == records.RECORD else folders[0]
    if not (folder / records.RECORD).exists():
        raise BadInput(f"{folder} holds no {records.RECORD}. Give the folder of one run.")
    record = records.read_record(folder)
    profile, cautions = recorded_profile(folder, record), []
    config, recorded = record.config, profile.timeline
    of_global_batch = -(-(config["global_batch"] or 0) // (config["batch_size"] * record.world_size))
    accumulate = settings.accumulate or of_global_batch or config["accumulate"]
    batch_size = settings.batch_size or recorded.samples
    # The passes grow with the batch, and the update does not.
    timeline = replace(recorded, samples=batch_size).at(recorded.samples / recorded.seconds)
    profile = replace(profile, timeline=timeline)
    if settings.speed:
        profile = profile.at(settings.speed, accumulate)
    elif record.environment["crowded"]:
        cautions.append(
            "That run had more ranks than cores, so its compute was too slow. Record one rank, or give speed."
        )
    elif batch_size != recorded.samples:
        cautions.append(
            f"That run had batch_size={recorded.samples}, and its passes were scaled in proportion, which "
            f"real ones seldom follow. Record batch_size={batch_size}, or give speed."
        )
    if record.finding:
        cautions.append(f"That run's verdict was different: {record.finding.message}")
    return profile, accumulate, cautions
