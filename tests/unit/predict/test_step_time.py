"""The step-time model, against cases that can be worked out by hand."""

import math
from dataclasses import replace
from itertools import product

import pytest
from predicting import FOUR, IDEAL, PROFILE

from bench.parallel.registry import BACKENDS
from bench.predict.cluster import CAN_CROSS, CAN_ORDER, TAKE_SPARSE, Cluster, Fabric, Strategy, adds_in_order
from bench.predict.profiles import Profile
from bench.predict.step_time import held_bytes, step_seconds
from bench.records.sparse_rows import SparseRows
from bench.records.timeline import Layer, Timeline


@pytest.mark.parametrize(
    ("strategy", "rate", "latency", "seconds"),
    [
        (Strategy("allreduce"), 12e6, 0, 1 + 1),
        (Strategy("allreduce", accumulate=3), 12e6, 0.01, 2.8 + 1 + 8 * 6 * 0.01),
        (Strategy("ddp"), 1e15, 0, 1),
        (Strategy("ddp", 100), 12e6, 0, 1 + 1),
        # The first layer's share of the backward pass, and then the wire's whole second.
        (Strategy("ddp", 0.5), 12e6, 0, 0.4 + 0.075 + 1),
        (Strategy("bucketed", 1), 12e6, 0, 0.4 + 0.075 + 1),
        # Here the wire waits for the pass, and only the last layer's time shows.
        (Strategy("bucketed", 1), 120e6, 0, 1 + 0.0125),
        (Strategy("ddp_fp16", 100), 12e6, 0, 1 + 0.5),
        (Strategy("byteps", 1000), 12e6, 0.01, 1 + 1 + 0.02),
        (Strategy("byteps", 1000, server_hosts=4), 12e6, 0, 1 + 1 / 1.5),
        (Strategy("byteps", 1000, server_hosts=2, colocate=False), 8e6, 0, 1 + 2),
        # The wire ends 0.475 s after the pass, and the last layer is needed 7/8 of a forward pass later.
        (Strategy("bucketed", 1, cross_barrier=True), 12e6, 0, 1 + 0.475 - 0.2625),
        # A ring takes six hops, and an ordered sum two.
        (Strategy("ddp", 100), 12e6, 0.01, 1 + 1 + 0.06),
        (Strategy("ddp", 100, ordered=True), 12e6, 0.01, 1 + 1 + 0.02),
        (Strategy("bucketed", 1, ordered=True), 12e6, 0.01, 0.4 + 0.075 + 1 + 0.02),
        # Horovod's buffers hold 1, 3 and 4 layers. Each waits for two rings, of which one is to agree on it.
        (Strategy("horovod"), 12e6, 0.01, 0.4 + 0.075 + 1 + 3 * 0.12),
        (Strategy("horovod", 1), 12e6, 0.01, 0.4 + 0.075 + 1 + 8 * 0.12),
        # A quarter of the update. Over gloo nothing overlaps, and a reduce-scatter is an all-reduce.
        (Strategy("fsdp"), 12e6, 0, 0.925 + 0.5 + 0.5 + 1),
        (Strategy("deepspeed", stage=2, accumulate=2), 12e6, 0, 1.825 + 2 * 1 + 0.5),
        (Strategy("fsdp", ordered=True), 12e6, 0, 0.925 + 0.5 + 0.5 + 0.5),
        (Strategy("zero", 100), 12e6, 0, 0.925 + 1 + 2 * 8 / 12),
    ],
)
def test_four_nodes_take_what_the_formulas_say(strategy, rate, latency, seconds):
    assert step_seconds(PROFILE, Cluster(4, 1, rate, latency), strategy, IDEAL) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("loss", "fabric", "strategy", "seconds"),
    [
        ({"tcp_seconds_per_byte": 1 / 12e6}, Fabric.TCP, Strategy("allreduce"), 1 + 2),
        ({"tcp_seconds_per_byte": 1 / 12e6}, Fabric.RDMA, Strategy("allreduce"), 1 + 1),
        ({"straggling": 0.1}, Fabric.RDMA, Strategy("allreduce"), 1 + 0.1 * math.sqrt(math.log(4)) + 1),
        ({"interference": 0.5}, Fabric.RDMA, Strategy("ddp", 0.5), 1.475 + 0.5 * 0.525),
        ({"interference": 1}, Fabric.RDMA, Strategy("ddp", 0.5), 1 + 1),
    ],
)
def test_what_real_machines_lose(loss, fabric, strategy, seconds):
    cluster, constants = replace(FOUR, fabric=fabric), replace(IDEAL, **loss)
    assert step_seconds(PROFILE, cluster, strategy, constants) == pytest.approx(seconds)


def test_nccl_takes_a_tree_where_a_rings_latency_would_be_worse():
    ring = Cluster(1024, 1, 16e6, 0.001)
    seconds = [
        step_seconds(PROFILE, c, Strategy("ddp", 100), IDEAL) for c in (ring, replace(ring, transport="nccl"))
    ]
    assert seconds == pytest.approx([1 + 1023 / 1024 + 2.046, 1 + 1 + 0.020])


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
def test_deepspeed_all_reduces_on_every_transport(transport):
    """An all-reduce takes a second and an all-gather half of one. Without compute, nothing hides either."""
    profile, cluster = PROFILE.at(1e12, 1), replace(FOUR, transport=transport)
    seconds = [step_seconds(profile, cluster, Strategy("deepspeed", stage=n), IDEAL) for n in (1, 2, 3)]
    assert all(math.isclose(one, 1.5, rel_tol=1e-6) for one in seconds)
    twice = step_seconds(profile, cluster, Strategy("deepspeed", stage=2, accumulate=2), IDEAL)
    assert twice == pytest.approx(2.5)


@pytest.mark.parametrize(("transport", "load"), [("gloo", 2 * 3 / 4), ("nccl", 2 * 6 / 8 + 7 / 8)])
def test_an_ordered_sum_begins_within_the_nodes_only_over_gloo(transport, load):
    """Over NCCL, each of a node's two ranks sends six of its eight slices to other nodes."""
    cluster = Cluster(4, 2, 8e6, 0, transport=transport)
    assert step_seconds(PROFILE, cluster, Strategy("ddp", 100, ordered=True), IDEAL) == pytest.approx(
        1 + load
    )


@pytest.mark.parametrize(
    ("crosses", "clips", "stall"), [(False, True, 0.9), (True, True, 0.4), (True, False, 0)]
)
def test_clipping_waits_for_the_first_leg_of_every_sum(crosses, clips, stall):
    """The last layer's sum takes a second, begins 0.1 s before the pass ends, and is needed 2 s after."""
    layers = (Layer("first", (1,), 2, 0.1, 1), Layer("last", (2_000_000,), 0, 0.1, 0))
    strategy = Strategy("bucketed", cross_barrier=crosses, ordered=True, clips=clips)
    seconds = step_seconds(Profile(Timeline(1, layers)), FOUR, strategy, IDEAL)
    assert seconds == pytest.approx(2.2 + stall, abs=1e-5)


@pytest.mark.parametrize(
    ("strategy", "transport", "copies", "rounds"),
    [
        (Strategy("ddp"), "gloo", 7, 3 * 3),
        (Strategy("ddp"), "nccl", 2 * 6, 2),
        (Strategy("bucketed", cross_barrier=True, ordered=True), "gloo", 2 * 6, 2),
        (Strategy("byteps", server_hosts=4), "gloo", 2 * 6, 2),
        (Strategy("allreduce", accumulate=3), "gloo", 3 * 2 * 6, 2),
    ],
)
def test_every_rank_gets_every_others_sparse_rows(strategy, transport, copies, rounds):
    """On gloo's ring, seven ranks' rows pass a link. Sent straight, two ranks' rows go to six others."""
    rows = SparseRows(10**6, 92, 8, ((1, 1000),))
    profile = Profile(Timeline(1, (Layer("table", (10**6, 23), 1, 2, 0, rows),)))
    seconds = step_seconds(profile, Cluster(4, 2, 1e5, 0.01, transport=transport), strategy, IDEAL)
    assert seconds == pytest.approx(3 * strategy.accumulate + copies + 0.01 * rounds)
    assert held_bytes(profile, 8, Strategy("ddp")) == 3 * 92e6 + 8 * 1e5


def test_the_backends_can_do_what_their_registry_says():
    def named(condition):
        return {name for name, backend in BACKENDS.items() if condition(backend)} - {"serial"}

    assert set(CAN_CROSS) == named(lambda backend: backend.can_cross_barrier)
    assert set(CAN_ORDER) == named(lambda backend: backend.can_order)
    assert set(TAKE_SPARSE) == named(lambda backend: backend.takes_sparse)
    for name, reduction, transport in product(
        CAN_ORDER, ("native", "ordered", "unordered"), ("gloo", "nccl")
    ):
        expected = BACKENDS[name].is_ordered(reduction, "none", transport)
        assert adds_in_order(name, reduction, transport) == expected


def test_memory_is_that_of_the_zero_paper():
    """Its authors give 16, 4 + 12/n, 2 + 14/n and 16/n bytes a parameter, for mixed-precision Adam."""
    profile = Profile(Timeline(1, (Layer("all", (7_500_000_000,), 1, 2),)), 2, optimizer_copies=6)
    strategies = Strategy("ddp"), Strategy("zero"), Strategy("deepspeed", stage=2), Strategy("fsdp")
    assert [round(held_bytes(profile, 64, s) / 1e9, 1) for s in strategies] == [120, 31.4, 16.6, 1.9]
