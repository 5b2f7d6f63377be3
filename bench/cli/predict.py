"""`python -m bench predict`: step time and efficiency on a cluster that does not exist yet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import pandas as pd

from bench import records
from bench.config.help import key_lines
from bench.config.plain import parsed
from bench.config.schema import key
from bench.config.units import delay_of, rate_of
from bench.errors import BadInput, Exit
from bench.predict.advice import Adviser, Forecast
from bench.predict.calibration import PACKAGED, Calibration
from bench.predict.profiles import known_work, recorded_work
from bench.predict.step_time import LOSSLESS, LOSSY, WRAPPERS, Choice, Cluster, Work
from bench.report.tables import print_table

_NODES = [2**power for power in range(1, 11)]
_WITH_SERVERS = "byteps +hosts"


@dataclass(frozen=True)
class Question:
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


def predict(arguments: Sequence[str]) -> Exit:
    if {"-h", "--help"} & set(arguments):
        print("usage: python -m bench predict [RUN] KEY=VALUE ...\n", *key_lines(Question()), sep="\n")
        return Exit.DONE
    question, folders = parsed(Question, arguments, "predict")
    if not question.link:
        raise BadInput("predict needs the hosts' rate. Add link=10gbit, for example.")
    rate, within = (
        rate_of(f"{k}={getattr(question, k)}", getattr(question, k), "10000gbit") / 8
        for k in ("link", "node_link")
    )
    pair = Cluster(2, question.gpus, rate, delay_of(f"latency={question.latency}", question.latency), within)
    work, accumulate, cautions = _work(question, folders)
    calibration = Calibration.read(
        Path(question.calibration).expanduser() if question.calibration else PACKAGED
    )
    adviser = Adviser(work, calibration, question.server_cost)
    clusters = [replace(pair, nodes=nodes) for nodes in sorted({*_NODES, question.nodes or 2})]
    table = pd.DataFrame(row for cluster in clusters for row in _rows(adviser, cluster, accumulate))
    if question.out:
        _save(table, Path(question.out).expanduser())

    size = sum(size for _, size in work.tensors)
    print(
        f"Predicted for {size / 1e6:,.4g} MB of gradient, {accumulate} x {work.timeline.samples} samples a "
        f"rank and step, and {1000 * work.alone(accumulate):,.1f} ms a step alone. Nothing here was measured."
    )
    for title, column, form in (
        ("Step, ms", "step_ms", "{:,.0f}" if work.alone() > 0.1 else "{:,.1f}"),
        ("Efficiency", "efficiency", "{:.0%}"),
    ):
        cells = table[column].map(form.format).radd(table["extrapolated"].map({True: "~", False: ""}))
        wide = table.assign(cell=cells).pivot(index="nodes", columns="variant", values="cell")
        print(f"\n{title}, predicted", end="")
        print_table(wide[table["variant"].unique()].reset_index())
    print(*_advice(question, adviser, clusters, accumulate), sep="\n")
    print(
        f"\nEach backend is at its best bucket size. {_WITH_SERVERS} has as many server hosts as nodes, each "
        f"costing {question.server_cost:g} of a node.",
        f"{' and '.join(LOSSY)} are lossy, and are never advised.",
        f"~ is extrapolated, with an unknown error. {calibration}",
        *cautions,
        sep="\n",
    )
    return Exit.DONE


def _work(question: Question, folders: Sequence[Path]) -> tuple[Work, int, list[str]]:
    if len(folders) + bool(question.model) != 1:
        raise BadInput(
            "predict starts from one run's folder, or from model=resnet50 speed=350. Give one of the two."
        )
    if question.mb and question.model != "payload":
        raise BadInput(f"mb={question.mb:g} applies only to model=payload. Leave it out.")
    if question.model:
        if not question.speed:
            raise BadInput(f"model={question.model} needs one rank's samples a second. Add speed=350, say.")
        return (
            known_work(question.model, question.mb, question.batch_size or 32, question.speed),
            question.accumulate or 1,
            [],
        )
    folder = folders[0].parent if folders[0].name == records.RECORD else folders[0]
    if not (folder / records.RECORD).exists():
        raise BadInput(f"{folder} holds no {records.RECORD}. Give the folder of one run.")
    record = records.read_record(folder)
    work, cautions = recorded_work(folder, record), []
    config, recorded = record.config, work.timeline
    accumulate = (
        question.accumulate
        or -(-(config["global_batch"] or 0) // (config["batch_size"] * record.world_size))
        or config["accumulate"]
    )
    batch_size = question.batch_size or recorded.samples
    # The passes grow with the batch, and the update does not.
    timeline = replace(recorded, samples=batch_size).at(recorded.samples / recorded.seconds)
    work = replace(work, timeline=timeline)
    if question.speed:
        work = work.at(question.speed, accumulate)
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
    return work, accumulate, cautions


def _rows(adviser: Adviser, cluster: Cluster, accumulate: int) -> list[dict[str, object]]:
    choices = {backend: Choice(backend) for backend in LOSSLESS[:3]}
    choices[_WITH_SERVERS] = Choice("byteps", server_hosts=cluster.nodes)
    choices |= {backend: Choice(backend) for backend in (*LOSSLESS[3:], *WRAPPERS, *LOSSY)}
    forecasts = {
        name: adviser.tuned(cluster, replace(own, accumulate=accumulate)) for name, own in choices.items()
    }
    return [
        {
            "nodes": cluster.nodes,
            "variant": name,
            "bucket_mb": forecast.choice.bucket_mb,
            "server_hosts": forecast.choice.server_hosts,
            "step_ms": 1000 * forecast.seconds,
            "samples_per_second": forecast.samples_per_second,
            "efficiency": forecast.efficiency,
            "origin": "predicted",
            "extrapolated": not forecast.is_validated,
        }
        for name, forecast in forecasts.items()
    ]


def _advice(question: Question, adviser: Adviser, clusters: Sequence[Cluster], accumulate: int) -> list[str]:
    one_node = adviser.tuned(replace(clusters[0], nodes=1), Choice("ddp", accumulate=accumulate))

    def last_to_pay(forecasts: Sequence[Forecast]) -> Forecast | None:
        least = question.pays * one_node.efficiency
        return next((forecast for forecast in reversed(forecasts) if forecast.efficiency >= least), None)

    bests = {cluster.nodes: adviser.best(cluster, accumulate) for cluster in clusters}
    furthest = last_to_pay(list(bests.values()))
    chosen = bests[question.nodes] if question.nodes else furthest or bests[2]
    # How far the advised backend goes, since another's reach is no reason to buy nodes for this one.
    last = last_to_pay([adviser.resized(chosen, nodes) for nodes in bests])
    if last and not question.nodes:
        chosen = last
    name, bar = _name(chosen), f"pays={question.pays:g} of one node's efficiency"
    if not last:
        reach = f"a second node does not pay: it keeps less than {bar} {_label(adviser.resized(chosen, 2))}."
    elif (nodes := last.cluster.nodes) == max(bests):
        reach = f"more nodes still pay at {nodes:,}: they keep {bar} {_label(last)}."
    else:
        twice = adviser.resized(chosen, 2 * nodes)
        reach = (
            f"more nodes stop paying after {nodes:,}, the most in the table that keep {bar}. Twice as many "
            f"would give {twice.samples_per_second / last.samples_per_second:.2f} times the samples "
            f"{_label(twice)}."
        )
    if furthest and furthest.cluster.nodes > (last.cluster.nodes if last else 1):
        reach += f" For {furthest.cluster.nodes:,} nodes to pay, change to {_name(furthest)}."
    lines = [f"Best on {chosen.cluster.nodes} nodes: {_in_words(chosen)}", f"With {name}, {reach}"]
    goal = f"{question.target:.0%} on {chosen.cluster.nodes} nodes"
    if (enough := adviser.accumulating_to(question.target, chosen.cluster, accumulate)) is None:
        lines.append(f"No accumulation within reason reaches {goal}. The exchange is too slow.")
    elif enough.choice.accumulate > accumulate:
        batch = round(enough.samples_per_second * enough.seconds)
        lines.append(f"For {goal}, if a global batch of {batch:,} still trains well: {_in_words(enough)}")
    return lines


def _name(forecast: Forecast) -> str:
    choice = forecast.choice
    share = Fraction(choice.server_hosts, forecast.cluster.nodes)
    return f"backend={choice.backend}" + (f" and extra server hosts ({share} a node)" if share else "")


def _label(forecast: Forecast) -> str:
    return "(predicted)" if forecast.is_validated else "(predicted, extrapolated)"


def _in_words(forecast: Forecast) -> str:
    choice = forecast.choice
    keys = [f"backend={choice.backend}"]
    if choice.bucket_mb:
        keys.append(f"backend.bucket_mb={choice.bucket_mb:g}")
    if choice.backend == "byteps":
        keys.append(f"backend.colocate=true servers={forecast.cluster.nodes + choice.server_hosts}")
    return (
        f"{' '.join(keys)} accumulate={choice.accumulate}, with {choice.server_hosts or 'no'} extra server "
        f"hosts. {1000 * forecast.seconds:,.1f} ms a step, {forecast.samples_per_second:,.0f} samples/s, "
        f"efficiency {forecast.efficiency:.0%} "
        f"{_label(forecast)}."
    )


def _save(table: pd.DataFrame, path: Path) -> None:
    try:
        with path.open("x", newline="") as file:
            table.to_csv(file, index=False)
    except OSError as error:
        raise BadInput(f"Cannot write out={path}: {error.strerror}. Choose another file.") from error
