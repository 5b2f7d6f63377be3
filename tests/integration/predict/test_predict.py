"""The step-time model against cases that can be worked out by hand, and the command."""

import json
import math
import os
import re
from dataclasses import replace

import pandas as pd
import pytest
import torch
from support import lockstep, run_command
from torch import nn

from bench.harness.workloads.layers import counted_timeline
from bench.predict.calibration import ON_GPUS, Calibration, Spread
from bench.predict.cluster import Cluster, Constants, Fabric, Strategy
from bench.predict.predictor import Predictor
from bench.predict.profiles import KNOWN_MODELS, Profile, known_profile
from bench.predict.sharding import held_bytes
from bench.predict.step_time import step_seconds
from bench.records.timeline import Layer, Timeline
from benchmarks import published
from benchmarks.layers import NAMES, layers_of

IDEAL = Constants(1, 1, 1, 0, 0, 1, 2, 0)
# Eight layers of 1 MB; 0.3 s forward, 0.6 s backward and 0.1 s for the update.
PROFILE = Profile(Timeline.even(2_000_000, 9).at(10), update_seconds=0.1)
# An all-reduce of those 8 MB takes four nodes a second.
FOUR = Cluster(4, 1, 12e6, 0)


def predict(line, folder):
    """What it prints, and its table."""
    status, printed = run_command("predict", *line.split(), "out=all.csv", cwd=folder)
    assert status == 0, printed
    table = pd.read_csv(folder / "all.csv")
    (folder / "all.csv").unlink()
    return printed, table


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
        # A quarter of the update. Over gloo nothing overlaps, and a reduce-scatter is an all-reduce.
        (Strategy("fsdp"), 12e6, 0, 0.925 + 0.5 + 0.5 + 1),
        (Strategy("deepspeed", stage=2, accumulate=2), 12e6, 0, 1.825 + 2 * 1 + 0.5),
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


def test_memory_is_that_of_the_zero_paper():
    """Its authors give 16, 4 + 12/n, 2 + 14/n and 16/n bytes a parameter, for mixed-precision Adam."""
    profile = Profile(Timeline(1, (Layer("all", (7_500_000_000,), 1, 2),)), 2, optimizer_copies=6)
    strategies = Strategy("ddp"), Strategy("zero"), Strategy("deepspeed", stage=2), Strategy("fsdp")
    assert [round(held_bytes(profile, 64, s) / 1e9, 1) for s in strategies] == [120, 31.4, 16.6, 1.9]


def test_a_spread_is_the_narrowest_that_holds_enough():
    assert Spread.holding([-5, -0.25, -0.1, 0, 0.1, 0.2, 0.3, 0.4, 0.5]) == Spread(0.25, 0.5)


def test_published_runs_are_predicted_within_the_targets():
    tables = published.calibrated()[1]
    left_out, further, _ = tables["errors"].rows
    assert left_out["median error"] <= 0.06
    assert further["median error"] < further["perfect scaling's median error"]
    ranges = {row["real runs"]: row for row in tables["ranges"].rows}
    assert min(row["in the range"] for row in ranges.values()) >= 0.8
    assert ranges["all"]["in the range, its source left out"] >= 0.8
    assert ranges["those that scale worse than 80%"]["number"] == 8


def test_the_known_models_are_torchvisions():
    assert json.loads(KNOWN_MODELS.read_bytes()) == {name: layers_of(name) for name in NAMES}
    # torchvision's documentation gives their parameters, and their multiplications in billions.
    for name, (parameters, billions) in {
        "resnet50": (25_557_032, 4.09),
        "vgg16": (138_357_544, 15.47),
    }.items():
        profile = known_profile(name)
        assert (profile.gradient_bytes, round(profile.forward / 2e9, 2)) == (4 * parameters, billions)


def test_layers_are_counted_in_the_order_of_their_use():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.late = nn.Embedding(100, 8), nn.Linear(4, 8, bias=False)
            self.early, self.unused = nn.Linear(8, 4, bias=False), nn.Parameter(torch.zeros(3))

        def forward(self, ids):
            return self.late(self.early(self.tokens(ids).to(self.late.weight.dtype))) @ self.tokens.weight.T

    layers = sorted(counted_timeline(Tied(), [5]).layers, key=lambda layer: layer.turn)
    found = [(layer.name.partition(".")[0], layer.forward) for layer in layers]
    assert found == [("late", 2 * 5 * (32 + 800)), ("early", 2 * 5 * 32), ("tokens", 0), ("unused", 0)]


def test_the_answer_comes_first_is_labelled_and_needs_no_torch(tmp_path):
    line = "predict model=vgg16 speed=220 batch_size=64 gpus=8 link=20gbit nodes=12 out=all.csv"
    result = lockstep(*line.split(), cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    table = pd.read_csv(tmp_path / "all.csv")
    assert (result.returncode, "torch" in result.stderr) == (0, False)
    assert (table["nodes"].min(), table["nodes"].max(), table["variant"].nunique()) == (2, 1024, 14)
    assert set(table["origin"]) == {"predicted"}
    assert table.query("nodes > 16")["extrapolated"].all()
    assert ((table["step_ms_low"] < table["step_ms"]) & (table["step_ms"] < table["step_ms_high"])).all()
    answer = result.stdout.partition("\n\n")[0].splitlines()
    assert answer[0].startswith("On 12 nodes of 8 ranks with 20gbit (tcp), backend=ddp")
    assert (len(answer), "(predicted)" in answer[0], "fsdp" in result.stdout) == (3, True, False)
    (tmp_path / "all.csv").unlink()
    assert "fsdp" in predict("model=vgg16 speed=220 link=20gbit grid=true", tmp_path)[0]


@pytest.mark.parametrize(("server_cost", "server_hosts"), [(1, 0), (0.1, 16)])
def test_extra_hosts_are_advised_only_when_they_are_cheap(tmp_path, server_cost, server_hosts):
    printed, _ = predict(f"model=vgg16 speed=220 link=1gbit nodes=16 server_cost={server_cost}", tmp_path)
    assert ("servers=32 with 16 extra hosts" in printed.splitlines()[0]) == bool(server_hosts)


def test_backends_whose_ranges_overlap_are_not_ranked():
    profile = known_profile("resnet50").with_batch(64).at(350, 1)
    predictor = Predictor(profile, Calibration.read(ON_GPUS), server_cost=1)
    cluster = Cluster(8, 8, 25e9 / 8, 50e-6, fabric=Fabric.TCP, transport="nccl")
    choice = predictor.choice(cluster, 1)
    assert choice.advised.strategy.backend == "ddp"
    assert {p.strategy.name for p in choice.level} >= {"bucketed", "byteps"}
    assert all(max(p.low, choice.advised.low) <= min(p.high, choice.advised.high) for p in choice.level)
    # Where the link is known to be no limit, further hosts only add to the price.
    fast = replace(cluster, bytes_per_second=1e12, is_measured=True)
    assert "byteps +hosts" in {p.strategy.name for p in predictor.choice(fast, 1).beaten}


def test_a_recorded_run_gives_its_own_compute_and_is_validated_only_in_range(train, tmp_path):
    run = train("backend=serial nodes=1 accumulate=2 steps=8")
    timeline = Timeline.from_json(json.loads((run.folder / "timeline.json").read_bytes()))
    assert sum(math.prod(layer.shape) for layer in timeline.layers) == 21_840
    assert min(timeline.layers, key=lambda layer: layer.turn).name.startswith("fc2")
    table = predict(f"{run.folder} link=100mbit fabric=emulated", tmp_path)[1].query("variant == 'ddp'")
    compute = sum(run.record.phases[phase]["p50"] for phase in ("data", "forward", "backward", "optimizer"))
    assert (table["step_ms"] * table["efficiency"]).tolist() == pytest.approx([1000 * compute] * 10)
    assert table["nodes"][~table["extrapolated"]].tolist() == [2, 4, 8]
    assert table["held_mb"].tolist() == pytest.approx([2 * 4 * 21_840 / 1e6] * 10)


@pytest.mark.parametrize(("batch_size", "accumulate"), [(32, 1), (1024, 1), (2, 1), (64, 4)])
def test_speed_holds_for_the_batch_asked_about(real, tmp_path, batch_size, accumulate):
    line = f"{real / 'serial'} speed=200 batch_size={batch_size} accumulate={accumulate} link=100gbit"
    table = predict(line, tmp_path)[1].query("server_hosts == 0")
    ideal = table["samples_per_second"] / table["efficiency"]
    assert ideal.tolist() == pytest.approx((200 * table["nodes"]).tolist())


def test_one_node_has_the_speed_that_was_given_for_it(tmp_path):
    (tmp_path / "at.csv").write_text("nodes,ranks,batch_size\n1,8,64\n")
    line = "model=resnet50 speed=400 node_speed=2800 gpus=8 batch_size=64 link=10gbit at=at.csv"
    row = predict(line, tmp_path)[1].iloc[0]
    assert (row["variant"], row["samples_per_second"], row["efficiency"]) == (
        "ddp",
        pytest.approx(2800),
        pytest.approx(0.875),
    )


def test_the_nodes_that_pay_are_those_of_the_advised_backend(tmp_path):
    printed, table = predict("model=resnet50 speed=350 link=10gbit nodes=2 pays=0.4", tmp_path)
    backend = re.search(r"backend=(\w+)", printed)[1]
    most = table.query(f"variant == '{backend}' and efficiency >= 0.4")["nodes"].max()
    assert f"of one node's efficiency up to {most:,} nodes" in printed


def test_several_links_give_what_each_gives_alone(tmp_path):
    line = "model=resnet50 speed=350 nodes=8 link="
    printed, both = predict(f"{line}100GbE,10gbit", tmp_path)
    alone = pd.concat([predict(f"{line}{link}", tmp_path)[1] for link in ("100gbit", "10gbit")])
    assert both.equals(alone.reset_index(drop=True))
    assert re.findall(r"^On 8 nodes with (\w+)", printed, re.MULTILINE) == ["10gbit", "100gbit"]


def test_a_model_that_does_not_fit_is_sharded(tmp_path):
    line = "model=payload mb=28000 speed=2 batch_size=4 gpus=8 nodes=4 link=400gbit fabric=rdma memory_gb="
    assert "backend=ddp" in predict(f"{line}120", tmp_path)[0]
    assert "backend=fsdp" in predict(f"{line}20", tmp_path)[0]
    assert "No backend fits" in predict(f"{line}1 nodes=2", tmp_path)[0]


def test_by_default_it_advises_on_a_tested_size_or_the_least_that_fits(tmp_path):
    assert predict("model=resnet50 speed=350 link=100gbit", tmp_path)[0].startswith("On 16 nodes")
    line = "model=payload mb=280000 node_speed=4 gpus=8 batch_size=1 link=100gbit memory_gb=2"
    assert predict(line, tmp_path)[0].startswith("On 128 nodes")  # 4 x 280 GB need 560 ranks


def test_it_says_when_the_assumed_link_within_a_node_is_the_limit(tmp_path):
    line = "model=vgg16 speed=2000 gpus=8 link=3200gbit fabric=rdma"
    assert "link within a node limits" in predict(line, tmp_path)[0]
    assert "link within a node limits" not in predict(f"{line} node_link=2400gbit", tmp_path)[0]


def test_it_takes_a_factory_or_a_name_from_torchvision(tmp_path):
    layers = "nn.Linear(10, width), nn.Linear({}, 1)"
    source = f"from torch import nn\ndef build(width):\n return nn.Sequential({layers})"
    (tmp_path / "mine.py").write_text(source.format("width"))
    (tmp_path / "odd.py").write_text(source.format(7))
    for model, parameters in {
        "model=custom model.factory=mine.py:build model.args.width=100": 1100 + 101,
        "model.factory=odd.py:build model.args.width=100": 1100 + 8,
        "model=squeezenet1_1": 1_235_496,
    }.items():
        printed, table = predict(f"{model} speed=100 link=1gbit optimizer=sgd", tmp_path)
        assert table["held_mb"][0] == pytest.approx(2 * 4 * parameters / 1e6)
        assert ("did not take a made-up sample" in printed) == ("odd" in model)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("model=vgg16 speed=1", "link=10gbit"),
        ("link=1gbit", "one run's folder"),
        ("link=1gbit model=vgg16", "speed=350"),
        ("link=1gbit model=bert speed=1", "custom"),
        ("link=fast model=vgg16 speed=1", "mbit"),
        ("link=2,5gbit model=vgg16 speed=1", "2.5gbit"),
        ("link=1gbit model=vgg16 speed=nan", "finite"),
        ("link=1gbit model=vgg16 speed=1 nodes=5000", "1024 or less"),
        ("link=1gbit model=vgg16 speed=100 node_speed=790", "gpus"),
        ("link=1gbit model=vgg16 speed=1 fabric=infiniband", "rdma"),
        ("link=1gbit model=vgg16 sped=1", "speed"),
        ("link=1gbit nowhere", "one run"),
        ("measured=nowhere", "nccl-tests"),
    ],
)
def test_bad_input_names_the_fix(tmp_path, line, fix):
    status, printed = run_command("predict", *line.split(), cwd=tmp_path)
    assert (status, fix in printed) == (2, True), printed
