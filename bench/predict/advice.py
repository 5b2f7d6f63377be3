"""The answer from a model and a network: which backend, with what settings, and up to how many nodes.

A `Predictor` stands for one model on one cluster, and predicts every backend there. Backends whose ranges
overlap are not ranked, and the plainest of those that no other beats is advised. `advise` makes a predictor
for each link and size that was asked about, and sets the advised backend beside its rivals.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from bench.errors import BadInput, listed, plural
from bench.predict.answer import Answer, headline, ranking, take_home, where
from bench.predict.calibration import COVERAGE, EMULATED, ON_GPUS, Calibration
from bench.predict.cluster import (
    CAN_CROSS,
    CAN_ORDER,
    TAKE_SPARSE,
    WRAPPERS,
    Cluster,
    Fabric,
    Strategy,
    adds_in_order,
)
from bench.predict.network_tests import MeasuredNetwork
from bench.predict.settings import NODES, PredictConfig, Work, at_the_given_speed, networks_for
from bench.predict.step_time import LinkCosts, held_bytes, step_seconds
from bench.records.predictions import JobSize, PredictedRow

_LOSSY = ("ddp_fp16", "ddp_powersgd")
# In each of these lists, the plainest comes first. Of the sharded backends, that keeps most on each rank.
_REPLICATED = [Strategy(name) for name in ("ddp", "bucketed", "byteps", "allreduce")]
_NEVER_ADVISED = [Strategy(name) for name in ("horovod", *WRAPPERS, *_LOSSY)]
_SHARDED = [Strategy("zero"), Strategy("deepspeed", stage=1), Strategy("deepspeed", stage=2)]
_SHARDED += [Strategy("fsdp"), Strategy("deepspeed", stage=3)]
_BUCKETS_MB = (25, 4, 100, 1, 0.25)
_TINY_BUCKET_MB, _TINY_GRADIENT = 0.01, 2**20  # none of those sizes lets so small a gradient overlap much
# A bucket size that is later in the order must be this much better. The model cannot tell finer gains.
_LEAST_GAIN = 1.02
_MOST_ACCUMULATION = 64
_MOST_LAYOUTS = 1000
_MOST_TABLES_NAMED = 4
_NOTABLE = 0.1  # a share of the speed that is worth a remark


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
        """Fill in the work's settings, and the best bucket size. `bucketed` and `byteps` choose theirs."""
        work, backend = self.work, strategy.backend
        ordered = adds_in_order(backend, work.reduction, self.cluster.transport)
        clips = work.clips or bool(self.settings.clip)
        may_cross = self.settings.cross_barrier and not work.needs_barrier and not work.profile.sparse
        # Only the owners of an ordered sum's slices know the norm before the whole gradient has arrived.
        crosses = may_cross and backend in CAN_CROSS and (not clips or (ordered and backend == "bucketed"))
        strategy = replace(
            strategy, accumulate=work.accumulate, cross_barrier=crosses, ordered=ordered, clips=clips
        )
        if backend not in ("ddp", "ddp_fp16", "zero", "horovod"):
            return strategy
        tiny = [_TINY_BUCKET_MB] if work.profile.gradient_bytes < _TINY_GRADIENT else []
        options = [replace(strategy, bucket_mb=size) for size in (*_BUCKETS_MB, *tiny)]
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
            extrapolated=bool(profile.sparse) or not self.calibration.covers(cluster, strategy),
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
        every = (*plain, served, by_hand, *_NEVER_ADVISED, *_SHARDED)
        return [self.predict(strategy) for strategy in every if self.can_run(strategy)]

    def can_run(self, strategy: Strategy) -> bool:
        """Return whether the backend takes the model's kind of gradients."""
        return strategy.backend in TAKE_SPARSE or not self.work.profile.sparse

    @property
    def torch_refuses_ddp(self) -> bool:
        """Return whether DDP would fail in the user's script. Only `backend=ddp` has a hook that mends it."""
        return bool(self.work.profile.sparse) and self.cluster.transport == "nccl"

    def fits(self, strategy: Strategy) -> bool:
        room = 1e9 * (self.settings.memory_gb or math.inf)
        strategy = replace(strategy, accumulate=self.work.accumulate)
        return held_bytes(self.work.profile, self.cluster.ranks, strategy) <= room

    @cached_property
    def candidates(self) -> dict[Strategy, PredictedRow]:
        """Predict the lossless backends that fit: the replicated ones, or else the sharded ones."""
        if self.fits(_REPLICATED[0]) or not self.can_run(_SHARDED[-1]):
            extras = sorted({self.cluster.nodes * eighths // 8 for eighths in (1, 2, 4, 6, 8)} - {0})
            served = (Strategy("byteps", server_hosts=extra) for extra in extras)
            strategies = [*_REPLICATED, max(served, key=lambda strategy: self.predict(strategy).efficiency)]
        else:  # where none fits, those that hold least come nearest
            held = {one: held_bytes(self.work.profile, self.cluster.ranks, one) for one in _SHARDED}
            strategies = [one for one in _SHARDED if self.fits(one) or held[one] == min(held.values())]
        if self.torch_refuses_ddp:
            strategies.remove(Strategy("ddp"))
        return {strategy: self.predict(strategy) for strategy in strategies}

    @cached_property
    def strategy(self) -> Strategy:
        """Return the plainest candidate that no other beats."""
        rows = self.candidates
        return next(one for one in rows if not any(_beats(other, rows[one]) for other in rows.values()))

    @property
    def advised(self) -> PredictedRow:
        return self.candidates[self.strategy]

    @property
    def sizes(self) -> list[int]:
        return sorted({*NODES, self.settings.nodes or 2})

    def usual_nodes(self) -> int:
        """Return the most nodes that pay, of the sizes that were tested, or the fewest on which it fits."""
        tested = [nodes for nodes in reversed(self.sizes) if nodes <= self.calibration.most_hosts]
        least = self.settings.pays * self.on(1).advised.efficiency
        paying = (nodes for nodes in tested if self.on(nodes).advised.efficiency >= least)
        sharded = self.sizes if self.can_run(_SHARDED[-1]) else []
        fitting = (nodes for nodes in sharded if self.on(nodes).fits(_SHARDED[-1]))
        return max(next(paying, 2), next(fitting, 2))


def _beats(a: PredictedRow, b: PredictedRow) -> bool:
    """Return whether a is the more efficient even at the slow end of its range, against b's fast end."""
    return a.efficiency * a.step_ms / a.step_ms_high > b.efficiency * b.step_ms / b.step_ms_low


def advise(
    settings: PredictConfig, work: Work, measured: MeasuredNetwork | None, at: Sequence[JobSize], gpus: int
) -> Answer:
    """Advise on each link: `at` those sizes if there are any, or else on one number of nodes."""
    networks = networks_for(settings, work, measured, gpus)
    fabric = next(iter(networks.values())).fabric
    if settings.calibration and fabric != Fabric.EMULATED:
        raise BadInput(f"calibration is fitted on emulated links. Leave it out, or fabric={fabric}.")
    packaged = EMULATED if fabric == Fabric.EMULATED else ON_GPUS
    calibration = Calibration.read(Path(settings.calibration or packaged).expanduser())
    profile, speed_in_node = at_the_given_speed(settings, work, gpus)
    work = replace(work, profile=profile)
    links = [Predictor(settings, work, calibration, networks[link], link, speed_in_node) for link in networks]
    if len(at) * len(links) > _MOST_LAYOUTS:
        raise BadInput(f"at has {len(at):,} rows. Keep at most {_MOST_LAYOUTS // len(links):,}.")

    if at:
        every = asked = [link.at(layout) for link in links for layout in at]
        featured = [max(asked, key=lambda one: one.advised.ranks)]
    else:
        # Several links are compared on as many nodes: those that suit the slowest.
        nodes = settings.nodes or min(link.usual_nodes() for link in links)
        every = [link.on(size) for link in links for size in link.sizes]
        asked = sorted((link.on(nodes) for link in links), key=lambda one: one.cluster.bytes_per_second)
        featured = asked
    chosen = [one.advised for one in asked]
    advised = {(row.link, row.variant) for row in chosen}
    # No further advice is built on figures that are in doubt.
    remarks = list(_doubts(asked, measured)) or ([] if at else list(_remarks(asked[0], asked[-1])))
    if len(asked) == 1:
        chosen = list(asked[0].candidates.values())
    rows = [replace(r, advised=(r.link, r.variant) in advised) for one in every for r in one.every_backend()]
    basis = [*_basis(links[0], rows, measured), *_unknowns(asked)]
    in_a_script = dict.fromkeys(line for one in featured for line in take_home(one.advised, work.reduction))
    sentences = [*map(_headline, featured), *remarks, *_on_sparse_rows(featured[0]), *in_a_script]
    return Answer(sentences, chosen, basis, rows)


def _headline(predictor: Predictor) -> str:
    """Return the advised backend's prediction, under the keys that would run it."""
    cluster, strategy, row = predictor.cluster, predictor.strategy, predictor.advised
    reduction = predictor.work.reduction
    keys = {
        f"backend={strategy.backend}": True,
        f"backend.bucket_mb={row.bucket_mb}": row.bucket_mb not in (None, 25),
        f"backend.stage={strategy.stage}": strategy.backend == "deepspeed",
        f"reduction={reduction}": reduction != "native" and strategy.backend in CAN_ORDER,
        f"backend.colocate=true servers={row.nodes + row.server_hosts}": strategy.backend == "byteps",
        f"with {plural(row.server_hosts, 'extra host')}": row.server_hosts > 0,
    }
    link = predictor.link if cluster.is_measured else f"{predictor.link} ({cluster.fabric})"
    return headline(row, f" with {link}", " ".join(key for key in keys if keys[key]))


def _remarks(given: Predictor, fastest: Predictor) -> Iterator[str]:
    """Compare the slowest link with the fastest. On one link, compare the backends and look ahead."""
    advised, settings = given.advised, given.settings
    if fastest is not given:
        gain = fastest.advised.samples_per_second / advised.samples_per_second
        yield f"So training is {gain:.2f} times as fast with {fastest.link} as with {given.link}."
        return
    others = [row for row in given.candidates.values() if row is not advised]
    beaten = [row for row in others if _beats(advised, row)]
    yield from ranking([row for row in others if row not in beaten], beaten, "more efficient")

    row, reach, goal = advised, _reach(given), f"{settings.target:.0%}"
    while row.efficiency < settings.target and 2 * row.accumulate <= _MOST_ACCUMULATION:
        row = replace(given, work=replace(given.work, accumulate=2 * row.accumulate)).predict(given.strategy)
    if row.efficiency < settings.target:
        yield f"{reach}, and no accumulation within reason reaches {goal} here."
    elif row is advised:
        yield f"{reach}."
    else:
        batch = f"a global batch of {row.batch_size * row.accumulate * row.ranks:,}"
        yield f"{reach}, and accumulate={row.accumulate} reaches {goal} here, if {batch} still trains well."


def _reach(given: Predictor) -> str:
    """Say up to how many nodes the advised backend pays. Another one's reach is no reason to buy for this."""
    advised, pays, in_one = given.advised, given.settings.pays, given.on(1).advised.efficiency
    bar = f"{pays:.0%} of one node's efficiency" + (f" of {in_one:.0%}" if in_one < 1 - _NOTABLE else "")
    for nodes in reversed(given.sizes):
        hosts = nodes * advised.server_hosts // advised.nodes
        row = given.on(nodes).predict(replace(given.strategy, server_hosts=hosts))
        if row.efficiency >= pays * in_one:
            more = " and perhaps more" if nodes == max(NODES) else ""
            label = " (extrapolated)" if row.extrapolated else ""
            return f"It keeps {bar} up to {nodes:,} nodes{more}{label}"
    return f"Two nodes keep under {bar}"


def _on_sparse_rows(given: Predictor) -> Iterator[str]:
    """Yield how large the sparse gradients were taken to be and why, and which backends they rule out."""
    work, profile = given.work, given.work.profile
    if not profile.sparse:
        return
    samples = work.accumulate * profile.timeline.samples
    counts = [f"{rows.rows(samples):,.0f} of {name}" for name, rows in profile.sparse.items()]
    if len(counts) > _MOST_TABLES_NAMED:
        total = sum(rows.rows(samples) for rows in profile.sparse.values())
        counts = [f"{total:,.0f} of {len(counts)} tensors"]
    size = _size(sum(profile.sparse_bytes(work.accumulate)) / 1e6)
    sent = f"Each rank sends every other its rows of sparse gradient, {size} a step: {listed(counts)}."
    counted_in = [count for count, _ in next(iter(profile.sparse.values())).touched]
    if work.assumes_rows:
        yield (
            f"{sent} That is assumed, with no data: no two samples share a row, and each looks up as many as "
            "a made-up one, or else one of each table. Add dataset.factory=module:name to count them."
        )
    elif samples in counted_in:
        yield f"{sent} They were counted in real batches."
    else:
        yield f"{sent} That is estimated from real batches of {listed(f'{n:,}' for n in counted_in)} samples."
    unable = dict.fromkeys(one.backend for one in (*_NEVER_ADVISED, *_SHARDED) if not given.can_run(one))
    ddp = (
        " ddp is not advised, since torch's own DDP refuses them over NCCL."
        if given.torch_refuses_ddp
        else ""
    )
    yield f"{listed(unable)} are left out, since they take no sparse gradients.{ddp}"


def _doubts(asked: Sequence[Predictor], measured: MeasuredNetwork | None) -> Iterator[str]:
    """Yield the reasons not to act on the advice as it stands."""
    settings = asked[0].settings
    too_large = [one.advised for one in asked if not one.fits(one.strategy)]
    if too_large:
        at_best = "fully sharded" if asked[0].can_run(_SHARDED[-1]) else "as none shards a sparse gradient"
        yield (
            f"No backend fits into memory_gb={settings.memory_gb:g} on {where(too_large[-1])}: {at_best}, "
            f"a rank holds {_size(too_large[-1].held_mb)}."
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
    if is_assumed and best.advised.step_ms > (1 + _NOTABLE) * unbounded.advised.step_ms:
        yield (
            f"The link within a node limits that, and was taken to be PCIe's {PredictConfig.node_link}. "
            "Give node_speed, or node_link: NVLink has 1200gbit or more."
        )


def _basis(given: Predictor, rows: Sequence[PredictedRow], measured: MeasuredNetwork | None) -> Iterator[str]:
    """Yield what the answer rests on. `given` has the work as the user described it."""
    work, profile = given.work, given.work.profile
    kind = "dense gradient" if profile.sparse else "gradient"
    yield (
        f"Predicted, not measured: {_size(profile.gradient_bytes / 1e6)} of {kind}, and "
        f"{1000 * profile.compute_seconds(work.accumulate):,.1f} ms for {work.accumulate} x "
        f"{profile.timeline.samples} samples a rank {'in one node' if profile.is_of_a_node else 'alone'}. "
        f"Unsharded, a rank holds {_size(rows[0].held_mb)} of weights, gradients and optimizer state, "
        f"the last being {profile.optimizer_copies:.2g} times the weights; optimizer= changes that."
    )
    yield (
        f"{given.calibration} A range holds at least {COVERAGE:.0%} of them. Any other backend, size or "
        "rate is extrapolated, and its range is a guess."
    )
    if profile.sparse:
        yield "None had sparse gradients. Adding up and updating all ranks' rows takes further time."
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
    widest = max(asked, key=lambda one: one.advised.step_ms_high / one.advised.step_ms_low)
    cluster, calibration = widest.cluster, widest.calibration
    if cluster.fabric == Fabric.EMULATED or cluster.nodes == 1:
        return
    strategy, row = widest.tuned(widest.strategy), widest.advised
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
