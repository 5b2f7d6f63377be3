"""The answer from a model and a network: which backend, with what settings, and up to how many nodes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.errors import BadInput, listed, plural
from bench.predict.answer import Answer, figures, where
from bench.predict.calibration import COVERAGE, EMULATED, ON_GPUS, Calibration
from bench.predict.cluster import LOSSY, Cluster, Fabric
from bench.predict.collectives import MeasuredNetwork
from bench.predict.link import Link
from bench.predict.predictor import Choice, Prediction, Predictor
from bench.predict.settings import NODES, PredictConfig, Work, at_the_given_speed, networks_for
from bench.records.predictions import Layout, PredictedRow

_MOST_LAYOUTS = 1000
_NOTABLE = 0.1  # a share of the speed that is worth a remark


def advise(
    settings: PredictConfig,
    work: Work,
    measured: MeasuredNetwork | None,
    layouts: Sequence[Layout],
    gpus: int,
) -> Answer:
    networks = networks_for(settings, work, measured, gpus)
    fabric = next(iter(networks.values())).fabric
    if settings.calibration and fabric != Fabric.EMULATED:
        raise BadInput(f"calibration is fitted on emulated links. Leave it out, or fabric={fabric}.")
    packaged = EMULATED if fabric == Fabric.EMULATED else ON_GPUS
    calibration = Calibration.read(Path(settings.calibration or packaged).expanduser())
    profile, speed_in_node = at_the_given_speed(settings, work, gpus)
    may_cross, memory = settings.cross_barrier and not work.needs_barrier, 1e9 * (settings.memory_gb or 1e9)
    predictor = Predictor(profile, calibration, settings.server_cost, may_cross, memory, speed_in_node)
    advisers = [_Adviser(settings, work, predictor, link, node) for link, node in networks.items()]
    answer = _at_layouts(advisers, layouts) if layouts else _by_size(advisers)
    sentences = answer.sentences
    if doubts := [*_doubts(answer, memory, measured), *_on_node_link(advisers, answer)]:
        sentences = [*sentences[: min(len(advisers), 2)], *doubts]
    advised = {(row.link, row.variant) for row in answer.chosen}
    rows = [replace(row, advised=(row.link, row.variant) in advised) for row in answer.rows]
    basis = [*_basis(settings, work, predictor, answer), *_on_network(measured), *_unknowns(advisers, answer)]
    return replace(answer, sentences=sentences, basis=basis, rows=rows)


@dataclass(frozen=True)
class _Adviser:
    """On one network."""

    settings: PredictConfig
    work: Work
    predictor: Predictor
    link: str
    node: Cluster

    @property
    def sizes(self) -> list[int]:
        return sorted({*NODES, self.settings.nodes or 2})

    @property
    def link_in_rows(self) -> str:
        return "measured" if self.node.is_measured else self.link

    def choice(self, nodes: int) -> Choice:
        return self.predictor.choice(replace(self.node, nodes=nodes), self.work.accumulate)

    def rows(self, nodes: int) -> list[PredictedRow]:
        every = self.predictor.every_backend(replace(self.node, nodes=nodes), self.work.accumulate)
        return list(map(self.row, every))

    def row(self, prediction: Prediction) -> PredictedRow:
        cluster, strategy = prediction.cluster, prediction.strategy
        return PredictedRow(
            nodes=cluster.nodes,
            variant=strategy.name,
            bucket_mb=strategy.bucket_mb,
            server_hosts=strategy.server_hosts,
            step_ms=1000 * prediction.seconds,
            samples_per_second=prediction.samples_per_second,
            efficiency=prediction.efficiency,
            extrapolated=not prediction.is_validated,
            step_ms_low=1000 * prediction.low,
            step_ms_high=1000 * prediction.high,
            ranks=cluster.ranks,
            batch_size=self.predictor.profile.timeline.samples,
            accumulate=strategy.accumulate,
            link=self.link_in_rows,
            model=self.work.name,
            held_mb=prediction.held_bytes / 1e6,
        )

    def last_to_pay(self, predictions: Iterator[Prediction]) -> Prediction | None:
        """Of predictions for ever fewer nodes."""
        least = self.settings.pays * self.choice(1).advised.efficiency
        return next((prediction for prediction in predictions if prediction.efficiency >= least), None)

    def usual_nodes(self) -> int:
        """The most that pay, of the sizes on which the model was tested; or the fewest on which it fits."""
        tested = [nodes for nodes in self.sizes if nodes <= self.predictor.calibration.most_hosts]
        last = self.last_to_pay(self.choice(nodes).advised for nodes in reversed(tested))
        fitting = (n for n in self.sizes if self.choice(n).advised.held_bytes <= self.predictor.memory_bytes)
        return max(last.cluster.nodes if last else 2, next(fitting, 2))

    def verdict(self, prediction: Prediction) -> str:
        row, fabric = self.row(prediction), "" if self.node.is_measured else f" ({self.node.fabric})"
        return f"On {where(row)} with {self.link}{fabric}, {_keys(prediction)} takes {figures(row)}."

    def outlook(self, advised: Prediction) -> str:
        """How far that backend goes, since another's reach is no reason to buy nodes for this one."""
        last = self.last_to_pay(self.predictor.resized(advised, nodes) for nodes in reversed(self.sizes))
        bar = f"{self.settings.pays:.0%} of one node's efficiency"
        if (in_one := self.choice(1).advised.efficiency) < 1 - _NOTABLE:
            bar += f", which is {in_one:.0%},"
        reach = (
            f"It keeps {bar} up to {last.cluster.nodes:,} nodes"
            if last
            else f"Two nodes keep under {bar.rstrip(',')}"
        )
        reach += " and perhaps more" if last and last.cluster.nodes == max(NODES) else ""
        reach += " (extrapolated)" if last and advised.is_validated and not last.is_validated else ""
        enough, goal = (
            self.predictor.accumulating_to(self.settings.target, advised),
            f"{self.settings.target:.0%}",
        )
        if enough is None:
            return f"{reach}, and no accumulation within reason reaches {goal} here."
        if enough.strategy.accumulate == advised.strategy.accumulate:
            return f"{reach}."
        return (
            f"{reach}, and accumulate={enough.strategy.accumulate} reaches {goal} here, if a global batch of "
            f"{enough.samples:,} still trains well."
        )


def _by_size(advisers: Sequence[_Adviser]) -> Answer:
    """Several links are compared on as many nodes: those that suit the slowest."""
    nodes = advisers[0].settings.nodes or min(adviser.usual_nodes() for adviser in advisers)
    rows = [row for adviser in advisers for size in adviser.sizes for row in adviser.rows(size)]
    choices = [adviser.choice(nodes) for adviser in advisers]
    if len(advisers) == 1:
        (adviser,), (choice,) = advisers, choices
        sentences = [adviser.verdict(choice.advised), *_ranking(choice), adviser.outlook(choice.advised)]
        return Answer(sentences, [], rows, [adviser.row(choice.advised)])
    pairs = sorted(zip(advisers, choices, strict=True), key=lambda pair: pair[0].node.bytes_per_second)
    (slowest, at_slowest), (fastest, at_fastest) = pairs[0], pairs[-1]
    gain = at_fastest.advised.samples_per_second / at_slowest.advised.samples_per_second
    sentences = [slowest.verdict(at_slowest.advised), fastest.verdict(at_fastest.advised)]
    sentences.append(f"So training is {gain:.2f} times as fast with {fastest.link} as with {slowest.link}.")
    return Answer(sentences, [], rows, [adviser.row(choice.advised) for adviser, choice in pairs])


def _at_layouts(advisers: Sequence[_Adviser], layouts: Sequence[Layout]) -> Answer:
    if len(layouts) * len(advisers) > _MOST_LAYOUTS:
        raise BadInput(f"at has {len(layouts):,} rows. Keep at most {_MOST_LAYOUTS // len(advisers):,}.")
    rows, chosen, largest = list[PredictedRow](), list[PredictedRow](), max(layouts, key=lambda at: at.ranks)
    sentences = []
    for general in advisers:
        for layout in layouts:
            profile = general.predictor.profile.with_batch(layout.batch_size)
            node = replace(general.node, ranks_per_node=layout.ranks_per_node)
            adviser = replace(general, node=node, predictor=replace(general.predictor, profile=profile))
            advised = adviser.choice(layout.nodes).advised
            rows += (_with_ranks(row, layout.ranks) for row in adviser.rows(layout.nodes))
            chosen.append(_with_ranks(adviser.row(advised), layout.ranks))
            if layout is largest:
                sentences.append(f"On {where(chosen[-1])}, {_keys(advised)} takes {figures(chosen[-1])}.")
    return Answer(sentences[:1], [], rows, chosen)


def _with_ranks(row: PredictedRow, ranks: int) -> PredictedRow:
    """Uneven nodes step as fast as their fullest."""
    return replace(row, ranks=ranks, samples_per_second=row.samples_per_second * ranks / row.ranks)


def _ranking(choice: Choice) -> Iterator[str]:
    def names(predictions: Sequence[Prediction]) -> str:
        return listed(prediction.strategy.name for prediction in predictions)

    parts = []
    if choice.level:
        parts.append(f"Its range overlaps with that of {names(choice.level)}, so they are not ranked")
        best = max(choice.level, key=lambda prediction: prediction.efficiency)
        if best.efficiency > (1 + _NOTABLE) * choice.advised.efficiency:
            parts.append(f", but {best.strategy.name} is worth a trial, at a predicted {best.efficiency:.0%}")
    if slower := [other for other in choice.beaten if choice.advised.beats(other)]:
        parts.append(f"{'; it' if parts else 'It'} is more efficient than {names(slower)}")
    if parts:
        yield f"{''.join(parts)}."


def _keys(prediction: Prediction) -> str:
    strategy = prediction.strategy
    keys = [f"backend={strategy.backend}"]
    if strategy.bucket_mb not in (None, 25):
        keys.append(f"backend.bucket_mb={strategy.bucket_mb:g}")
    if strategy.backend == "deepspeed":
        keys.append(f"backend.stage={strategy.stage}")
    if strategy.backend == "byteps":
        keys.append(f"backend.colocate=true servers={prediction.cluster.nodes + strategy.server_hosts}")
    if strategy.server_hosts:
        keys.append(f"with {plural(strategy.server_hosts, 'extra host')}")
    return " ".join(keys)


def _basis(settings: PredictConfig, work: Work, predictor: Predictor, answer: Answer) -> Iterator[str]:
    profile, rows = predictor.profile, answer.rows
    yield (
        f"Predicted, not measured: {_size(profile.gradient_bytes / 1e6)} of gradient, and "
        f"{1000 * profile.compute_seconds(work.accumulate):,.1f} ms for {work.accumulate} x "
        f"{profile.timeline.samples} samples a rank {'in one node' if profile.is_of_a_node else 'alone'}. "
        f"Unsharded, a rank holds {_size(rows[0].held_mb)} of weights, gradients and optimizer state, "
        f"the last being {profile.optimizer_copies:.2g} times the gradient; optimizer= changes that."
    )
    yield (
        f"{predictor.calibration} A range holds at least {COVERAGE:.0%} of them. Any other backend, size or "
        "rate is extrapolated, and its range is a guess."
    )
    if any(row.batch_size != profile.timeline.samples for row in rows):
        yield "At other batch sizes the passes were scaled in proportion, which real ones seldom follow."
    if settings.grid:
        yield (
            f"{listed(LOSSY)} are lossy, and are never advised. +hosts has a server host for each node, at "
            f"server_cost={settings.server_cost:g}."
        )
    yield from work.cautions


def _doubts(answer: Answer, memory_bytes: float, measured: MeasuredNetwork | None) -> Iterator[str]:
    """What matters more than any ranking."""
    if too_large := [row for row in answer.chosen if 1e6 * (row.held_mb or 0) > memory_bytes]:
        yield (
            f"No backend fits into memory_gb={memory_bytes / 1e9:g} on {where(too_large[-1])}: fully "
            f"sharded, a rank holds {_size(too_large[-1].held_mb)}."
        )
    if measured and measured.nodes == 2 and any(row.nodes > 2 for row in answer.chosen):
        yield (
            "Do not rely on the measured network: two nodes are too few to extrapolate from, since a "
            "collective can reach twice the bus bandwidth there that it would on more. Test three or more."
        )
    yield from measured.doubts if measured else ()


def _on_node_link(advisers: Sequence[_Adviser], answer: Answer) -> Iterator[str]:
    """Its default suits PCIe, and few would think of it."""
    adviser = max(advisers, key=lambda adviser: adviser.node.bytes_per_second)
    unbounded = replace(adviser, node=replace(adviser.node, bytes_per_second_within=math.inf))
    if adviser.settings.node_link != PredictConfig.node_link or adviser == unbounded:
        return
    nodes = max(row.nodes for row in answer.chosen)
    gain = adviser.choice(nodes).advised.seconds / unbounded.choice(nodes).advised.seconds
    if gain > 1 + _NOTABLE:
        yield (
            f"The link within a node limits that, and was taken to be PCIe's {PredictConfig.node_link}. "
            "Give node_speed, or node_link: NVLink has 1200gbit or more."
        )


def _size(megabytes: float | None) -> str:
    return f"{megabytes / 1000:,.1f} GB" if megabytes and megabytes >= 1000 else f"{megabytes:.4g} MB"


def _unknowns(advisers: Sequence[_Adviser], answer: Answer) -> Iterator[str]:
    """Say what the widest advised range leaves open, and which measurement would narrow it by how much."""
    row = max(answer.chosen, key=lambda row: row.step_ms_high / row.step_ms_low)
    adviser = next(adviser for adviser in advisers if adviser.link_in_rows == row.link)
    if adviser.node.fabric == Fabric.EMULATED or row.nodes == 1:
        return
    calibration, profile = adviser.predictor.calibration, adviser.predictor.profile.with_batch(row.batch_size)
    cluster = replace(adviser.node, nodes=row.nodes, ranks_per_node=row.layout.ranks_per_node)
    strategy = replace(adviser.predictor, profile=profile).choice(cluster, row.accumulate).advised.strategy
    width = (row.step_ms_high - row.step_ms_low) / row.step_ms
    steps = "Step times on 1, 2 and 4 nodes, as measured=steps.csv, show that"
    if cluster.is_measured:
        yield (
            f"The range spans {width:.0%} of the step, since a network test does not show how much of the "
            f"exchange your training hides. {steps}."
        )
        return
    least, usual = (
        Link(one, strategy, calibration.constants).bytes_per_second
        for one in (calibration.poorest(cluster), cluster)
    )
    tested = replace(cluster, bytes_per_second=usual, is_measured=True)
    seconds, low, high = calibration.seconds(profile, tested, strategy)
    slowest, nominal = float(f"{8e-9 * least:.2g}"), 8e-9 * cluster.bytes_per_second
    yield (
        f"Unknown without a measurement: what the link delivers. The range allows for {slowest:,g} to "
        f"{nominal:,g} Gbit/s, and so spans {width:.0%} of the step. With `network` or nccl-tests on three "
        f"nodes, as measured=, it would span about {(high - low) / seconds:.0%}. Also unknown is how much of "
        f"the exchange your training hides. {steps}."
    )


def _on_network(measured: MeasuredNetwork | None) -> Iterator[str]:
    if not measured:
        return
    yield (
        f"The test reached a bus bandwidth of {8e-9 * measured.bytes_per_second:,.4g} Gbit/s over "
        f"{measured.transport}, with {measured.ranks} ranks on {plural(measured.nodes, 'node')}."
    )
    if measured.nodes == 1:
        yield "So it stands for node_link, and says nothing of the network."
    yield from measured.cautions
