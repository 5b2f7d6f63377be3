"""The answer from a model and a network: which backend, with what settings, and up to how many nodes.

A `Predictor` stands for one model on one cluster, and predicts every backend there. Backends whose ranges
overlap are not ranked, and the plainest of those that no other beats is advised. `advise` makes a predictor
for each link and size that was asked about, and puts their choices into words.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from bench.errors import BadInput, listed, plural
from bench.predict.answer import Answer, headline, ranking, where
from bench.predict.calibration import COVERAGE, EMULATED, ON_GPUS, Calibration
from bench.predict.cluster import CAN_CROSS, WRAPPERS, Cluster, Fabric, Strategy
from bench.predict.network_tests import MeasuredNetwork
from bench.predict.settings import NODES, PredictConfig, Work, at_the_given_speed, networks_for
from bench.predict.step_time import LinkCosts, held_bytes, step_seconds
from bench.records.predictions import JobSize, PredictedRow

_LOSSY = ("ddp_fp16", "ddp_powersgd")
# In each of these lists, the plainest comes first. Of the sharded backends, that keeps most on each rank.
_REPLICATED = [Strategy(name) for name in ("ddp", "bucketed", "byteps", "allreduce")]
_SHARDED = [Strategy("zero"), Strategy("deepspeed", stage=1), Strategy("deepspeed", stage=2)]
_SHARDED += [Strategy("fsdp"), Strategy("deepspeed", stage=3)]
_DDP_BUCKETS_MB = (25, 4, 100, 1, 0.25)
# A bucket size that is later in the order must be this much better. The model cannot tell finer gains.
_LEAST_GAIN = 1.02
_MOST_ACCUMULATION = 64
_MOST_LAYOUTS = 1000
_NOTABLE = 0.1  # a share of the speed that is worth a remark


class Choice(NamedTuple):
    """The outcome among the backends that train the same model, and fit into the memory if any does."""

    strategy: Strategy  # the plainest that no other beats
    advised: PredictedRow  # its prediction
    level: list[PredictedRow]  # the others that none beats
    beaten: list[PredictedRow]  # those that the advised one beats


@dataclass(frozen=True)
class Predictor:
    """Predicts one model's training on one cluster."""

    settings: PredictConfig
    work: Work
    calibration: Calibration
    cluster: Cluster
    link: str  # its name, for people
    speed_in_node: float = 1  # over a lone rank's, where the profile is a node's
    ranks: int | None = None  # if stated, since not all nodes may be full

    def on(self, nodes: int) -> Self:
        """Return a predictor for that many of the same nodes."""
        return replace(self, cluster=replace(self.cluster, nodes=nodes))

    def at(self, layout: JobSize) -> Self:
        """Return a predictor for those nodes and ranks, at that batch size."""
        work = replace(self.work, profile=self.work.profile.with_batch(layout.batch_size))
        cluster = replace(self.cluster, nodes=layout.nodes, ranks_per_node=layout.ranks_per_node)
        return replace(self, work=work, cluster=cluster, ranks=layout.ranks)

    def tuned(self, strategy: Strategy) -> Strategy:
        """Fill in the work's settings, and DDP's best bucket size. `bucketed` and `byteps` choose theirs."""
        may_cross = self.settings.cross_barrier and not self.work.needs_barrier
        crosses = may_cross and strategy.backend in CAN_CROSS
        strategy = replace(strategy, accumulate=self.work.accumulate, cross_barrier=crosses)
        if strategy.backend not in ("ddp", "ddp_fp16", "zero"):
            return strategy
        options = [replace(strategy, bucket_mb=size) for size in _DDP_BUCKETS_MB]
        profile, constants = self.work.profile, self.calibration.constants
        seconds = {option: step_seconds(profile, self.cluster, option, constants) for option in options}
        return next(option for option in options if seconds[option] <= _LEAST_GAIN * min(seconds.values()))

    def predict(self, strategy: Strategy) -> PredictedRow:
        """Predict a backend at its best. The efficiency counts the servers' hosts at their cost."""
        profile, cluster, strategy = self.work.profile, self.cluster, self.tuned(strategy)
        seconds, low, high = self.calibration.seconds(profile, cluster, strategy)
        speed = profile.timeline.samples * strategy.accumulate * cluster.ranks / seconds
        paid = 1 + self.settings.server_cost * strategy.server_hosts / cluster.nodes
        return PredictedRow(
            nodes=cluster.nodes,
            variant=strategy.name,
            bucket_mb=strategy.bucket_mb,
            server_hosts=strategy.server_hosts,
            step_ms=1000 * seconds,
            # Uneven nodes step as fast as their fullest.
            samples_per_second=speed * self.ranks / cluster.ranks if self.ranks else speed,
            efficiency=self.speed_in_node * profile.compute_seconds(strategy.accumulate) / seconds / paid,
            extrapolated=not self.calibration.covers(cluster, strategy),
            step_ms_low=1000 * low,
            step_ms_high=1000 * high,
            ranks=self.ranks or cluster.ranks,
            batch_size=profile.timeline.samples,
            accumulate=strategy.accumulate,
            link="measured" if cluster.is_measured else self.link,
            model=self.work.name,
            held_mb=held_bytes(profile, cluster.ranks, strategy) / 1e6,
        )

    def every_backend(self) -> list[PredictedRow]:
        *plain, by_hand = _REPLICATED
        served = Strategy("byteps", server_hosts=self.cluster.nodes)
        return list(
            map(self.predict, [*plain, served, by_hand, *map(Strategy, WRAPPERS + _LOSSY), *_SHARDED])
        )

    def fits(self, strategy: Strategy) -> bool:
        room = 1e9 * (self.settings.memory_gb or math.inf)
        return held_bytes(self.work.profile, self.cluster.ranks, strategy) <= room

    @cached_property
    def choice(self) -> Choice:
        """Choose among the replicated backends, or among the sharded ones if the model needs them."""
        if self.fits(_REPLICATED[0]):
            extras = sorted({self.cluster.nodes * eighths // 8 for eighths in (1, 2, 4, 6, 8)} - {0})
            served = (Strategy("byteps", server_hosts=extra) for extra in extras)
            strategies = [*_REPLICATED, max(served, key=lambda strategy: self.predict(strategy).efficiency)]
        else:
            held = {one: held_bytes(self.work.profile, self.cluster.ranks, one) for one in _SHARDED}
            strategies = [one for one in _SHARDED if self.fits(one) or held[one] == min(held.values())]
        rows = {strategy: self.predict(strategy) for strategy in strategies}
        first, *level = (one for one in rows if not any(_beats(other, rows[one]) for other in rows.values()))
        beaten = [row for row in rows.values() if _beats(rows[first], row)]
        return Choice(self.tuned(first), rows[first], [rows[one] for one in level], beaten)

    @property
    def sizes(self) -> list[int]:
        return sorted({*NODES, self.settings.nodes or 2})

    @cached_property
    def efficiency_of_one_node(self) -> float:
        return self.on(1).choice.advised.efficiency

    def pays(self, row: PredictedRow) -> bool:
        return row.efficiency >= self.settings.pays * self.efficiency_of_one_node

    def usual_nodes(self) -> int:
        """Return the most nodes that pay, of the sizes that were tested, or the fewest on which it fits."""
        tested = [nodes for nodes in self.sizes if nodes <= self.calibration.most_hosts]
        paying = (nodes for nodes in reversed(tested) if self.pays(self.on(nodes).choice.advised))
        fitting = (nodes for nodes in self.sizes if self.on(nodes).fits(_SHARDED[-1]))
        return max(next(paying, 2), next(fitting, 2))

    def largest_that_pays(self) -> PredictedRow | None:
        """Grow the advised backend, since another one's reach is no reason to buy nodes for this one."""
        strategy = self.choice.strategy
        for nodes in reversed(self.sizes):
            hosts = nodes * strategy.server_hosts // self.cluster.nodes
            row = self.on(nodes).predict(replace(strategy, server_hosts=hosts))
            if self.pays(row):
                return row
        return None

    def accumulating_to_target(self) -> PredictedRow | None:
        """Double the advised backend's `accumulate` until it reaches the target, or give up."""
        row = self.choice.advised
        while row.efficiency < self.settings.target:
            if 2 * row.accumulate > _MOST_ACCUMULATION:
                return None
            work = replace(self.work, accumulate=2 * row.accumulate)
            row = replace(self, work=work).predict(self.choice.strategy)
        return row


def _beats(a: PredictedRow, b: PredictedRow) -> bool:
    """Return whether a is the more efficient even at the slow end of its range, against b's fast end."""
    return a.efficiency * a.step_ms / a.step_ms_high > b.efficiency * b.step_ms / b.step_ms_low


def advise(
    settings: PredictConfig,
    work: Work,
    measured: MeasuredNetwork | None,
    layouts: Sequence[JobSize],
    gpus: int,
) -> Answer:
    """Advise on each link: at the `layouts` if there are any, or else on one number of nodes."""
    networks = networks_for(settings, work, measured, gpus)
    fabric = next(iter(networks.values())).fabric
    if settings.calibration and fabric != Fabric.EMULATED:
        raise BadInput(f"calibration is fitted on emulated links. Leave it out, or fabric={fabric}.")
    packaged = EMULATED if fabric == Fabric.EMULATED else ON_GPUS
    calibration = Calibration.read(Path(settings.calibration or packaged).expanduser())
    profile, speed_in_node = at_the_given_speed(settings, work, gpus)
    work = replace(work, profile=profile)
    links = [
        Predictor(settings, work, calibration, node, link, speed_in_node) for link, node in networks.items()
    ]
    if len(layouts) * len(links) > _MOST_LAYOUTS:
        raise BadInput(f"at has {len(layouts):,} rows. Keep at most {_MOST_LAYOUTS // len(links):,}.")

    if layouts:
        every = asked = [link.at(layout) for link in links for layout in layouts]
        featured = [max(asked, key=lambda one: one.ranks or 0)]
    else:
        # Several links are compared on as many nodes: those that suit the slowest.
        nodes = settings.nodes or min(link.usual_nodes() for link in links)
        every = [link.on(size) for link in links for size in link.sizes]
        asked = sorted((link.on(nodes) for link in links), key=lambda one: one.cluster.bytes_per_second)
        featured = [asked[0], asked[-1]] if len(asked) > 1 else asked
    # A doubt matters more than any remark.
    remarks = list(_doubts(asked, measured)) or ([] if layouts else _remarks(featured))
    chosen = [one.choice.advised for one in asked]
    advised = {(row.link, row.variant) for row in chosen}
    rows = [replace(r, advised=(r.link, r.variant) in advised) for one in every for r in one.every_backend()]
    basis = [*_basis(links[0], rows, measured), *_unknowns(asked)]
    return Answer([*map(_headline, featured), *remarks], basis, rows, chosen)


def _headline(predictor: Predictor) -> str:
    """Return the advised backend's prediction, under the keys that would run it."""
    cluster, strategy = predictor.cluster, predictor.choice.strategy
    keys = {
        f"backend={strategy.backend}": True,
        f"backend.bucket_mb={strategy.bucket_mb}": strategy.bucket_mb not in (None, 25),
        f"backend.stage={strategy.stage}": strategy.backend == "deepspeed",
        f"backend.colocate=true servers={cluster.nodes + strategy.server_hosts}": strategy.backend
        == "byteps",
        f"with {plural(strategy.server_hosts, 'extra host')}": strategy.server_hosts > 0,
    }
    link = predictor.link if cluster.is_measured else f"{predictor.link} ({cluster.fabric})"
    return headline(predictor.choice.advised, f" with {link}", " ".join(key for key in keys if keys[key]))


def _remarks(featured: Sequence[Predictor]) -> list[str]:
    """Compare the slowest link with the fastest. On one link, compare the backends and look ahead."""
    slow, fast = featured[0], featured[-1]
    _, advised, level, beaten = slow.choice
    if fast is not slow:
        gain = fast.choice.advised.samples_per_second / advised.samples_per_second
        return [f"So training is {gain:.2f} times as fast with {fast.link} as with {slow.link}."]
    best, aside = max(level, key=lambda row: row.efficiency, default=advised), ""
    if best.efficiency > (1 + _NOTABLE) * advised.efficiency:
        aside = f", but {best.variant} is worth a trial, at a predicted {best.efficiency:.0%}"
    return [*ranking(level, beaten, "more efficient", aside), f"{_reach(slow)}{_accumulation(slow)}."]


def _reach(predictor: Predictor) -> str:
    """Return the clause on how many nodes pay, which `_accumulation` continues."""
    last, in_one = predictor.largest_that_pays(), predictor.efficiency_of_one_node
    bar = f"{predictor.settings.pays:.0%} of one node's efficiency"
    bar += f", which is {in_one:.0%}," if in_one < 1 - _NOTABLE else ""
    if not last:
        return f"Two nodes keep under {bar.rstrip(',')}"
    more = " and perhaps more" if last.nodes == max(NODES) else ""
    label = " (extrapolated)" if last.extrapolated and not predictor.choice.advised.extrapolated else ""
    return f"It keeps {bar} up to {last.nodes:,} nodes{more}{label}"


def _accumulation(predictor: Predictor) -> str:
    row, goal = predictor.accumulating_to_target(), f"{predictor.settings.target:.0%}"
    if row is None:
        return f", and no accumulation within reason reaches {goal} here"
    if row.accumulate == predictor.work.accumulate:
        return ""
    batch = f"a global batch of {row.batch_size * row.accumulate * row.ranks:,}"
    return f", and accumulate={row.accumulate} reaches {goal} here, if {batch} still trains well"


def _doubts(asked: Sequence[Predictor], measured: MeasuredNetwork | None) -> Iterator[str]:
    """Yield the reasons not to act on the advice as it stands."""
    settings = asked[0].settings
    too_large = [one.choice.advised for one in asked if not one.fits(one.choice.strategy)]
    if too_large:
        yield (
            f"No backend fits into memory_gb={settings.memory_gb:g} on {where(too_large[-1])}: fully "
            f"sharded, a rank holds {_size(too_large[-1].held_mb)}."
        )
    if measured and measured.nodes == 2 and any(one.cluster.nodes > 2 for one in asked):
        yield (
            "Do not rely on the measured network: two nodes are too few to extrapolate from, since a "
            "collective can reach twice the bus bandwidth there that it would on more. Test three or more."
        )
    yield from measured.doubts if measured else ()
    # The default of node_link suits PCIe, and few would think of changing it.
    best = max(asked, key=lambda one: (one.cluster.bytes_per_second, one.cluster.nodes))
    unbounded = replace(best, cluster=replace(best.cluster, bytes_per_second_within=math.inf))
    is_assumed = settings.node_link == PredictConfig.node_link and not (measured and measured.nodes == 1)
    if is_assumed and best.choice.advised.step_ms > (1 + _NOTABLE) * unbounded.choice.advised.step_ms:
        yield (
            f"The link within a node limits that, and was taken to be PCIe's {PredictConfig.node_link}. "
            "Give node_speed, or node_link: NVLink has 1200gbit or more."
        )


def _basis(given: Predictor, rows: Sequence[PredictedRow], measured: MeasuredNetwork | None) -> Iterator[str]:
    """Yield what the answer rests on. `given` has the work as the user described it."""
    work, profile = given.work, given.work.profile
    yield (
        f"Predicted, not measured: {_size(profile.gradient_bytes / 1e6)} of gradient, and "
        f"{1000 * profile.compute_seconds(work.accumulate):,.1f} ms for {work.accumulate} x "
        f"{profile.timeline.samples} samples a rank {'in one node' if profile.is_of_a_node else 'alone'}. "
        f"Unsharded, a rank holds {_size(rows[0].held_mb)} of weights, gradients and optimizer state, "
        f"the last being {profile.optimizer_copies:.2g} times the gradient; optimizer= changes that."
    )
    yield (
        f"{given.calibration} A range holds at least {COVERAGE:.0%} of them. Any other backend, size or "
        "rate is extrapolated, and its range is a guess."
    )
    if any(row.batch_size != profile.timeline.samples for row in rows):
        yield "At other batch sizes the passes were scaled in proportion, which real ones seldom follow."
    if given.settings.grid:
        yield (
            f"{listed(_LOSSY)} are lossy, and are never advised. +hosts has a server host for each node, at "
            f"server_cost={given.settings.server_cost:g}."
        )
    yield from work.cautions
    if measured:
        yield (
            f"The test reached a bus bandwidth of {8e-9 * measured.bytes_per_second:,.4g} Gbit/s over "
            f"{measured.transport}, with {measured.ranks} ranks on {plural(measured.nodes, 'node')}."
        )
        if measured.nodes == 1:
            yield "So it stands for node_link, and says nothing of the network."
        yield from measured.cautions


def _unknowns(asked: Sequence[Predictor]) -> Iterator[str]:
    """Yield what the widest advised range leaves open, and which measurement would narrow it by how much."""
    widest = max(asked, key=lambda one: one.choice.advised.step_ms_high / one.choice.advised.step_ms_low)
    cluster, calibration = widest.cluster, widest.calibration
    if cluster.fabric == Fabric.EMULATED or cluster.nodes == 1:
        return
    strategy, row, _, _ = widest.choice
    width = (row.step_ms_high - row.step_ms_low) / row.step_ms
    overlap = "how much of the exchange your training hides. Step times on 1, 2 and 4 nodes, as "
    overlap += "measured=steps.csv, show that."
    if cluster.is_measured:
        yield f"The range spans {width:.0%} of the step, since a network test does not show {overlap}"
        return
    usual = LinkCosts(cluster, strategy, calibration.constants).bytes_per_second
    least = LinkCosts(calibration.poorest(cluster), strategy, calibration.constants).bytes_per_second
    tested = replace(cluster, bytes_per_second=usual, is_measured=True)
    seconds, low, high = calibration.seconds(widest.work.profile, tested, strategy)
    slowest, nominal = float(f"{8e-9 * least:.2g}"), 8e-9 * cluster.bytes_per_second
    yield (
        f"Unknown without a measurement: what the link delivers. The range allows for {slowest:,g} to "
        f"{nominal:,g} Gbit/s, and so spans {width:.0%} of the step. With `network` or nccl-tests on three "
        f"nodes, as measured=, it would span about {(high - low) / seconds:.0%}. Also unknown is {overlap}"
    )


def _size(megabytes: float | None) -> str:
    return f"{megabytes / 1000:,.1f} GB" if megabytes and megabytes >= 1000 else f"{megabytes:.4g} MB"
