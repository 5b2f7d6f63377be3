"""`predict` from a specification."""

import json
import re
import shutil
from dataclasses import asdict, replace

import pandas as pd
import pytest
from predicting import output, predict
from reporting import run_here
from support import ROOT

from bench.predict.advice import Predictor, _remarks
from bench.predict.calibration import ON_GPUS, Calibration
from bench.predict.cluster import Cluster, Fabric
from bench.predict.profiles import known_profile
from bench.predict.settings import PredictConfig, Work


def test_backends_whose_ranges_overlap_are_not_ranked():
    work = Work("resnet50", known_profile("resnet50").with_batch(64).at(350, 1))
    cluster = Cluster(8, 8, 25e9 / 8, 50e-6, fabric=Fabric.TCP, transport="nccl")
    predictor = Predictor(PredictConfig(), work, Calibration.read(ON_GPUS), cluster, "25gbit")
    advised, overlaps = predictor.advised, next(_remarks(predictor, predictor))
    level = [row for row in predictor.candidates.values() if f" {row.variant}" in overlaps]
    assert overlaps.endswith("so they are not ranked.")
    assert advised.variant == "ddp"
    assert {row.variant for row in level} >= {"bucketed", "byteps"}
    assert all(
        row.step_ms_low <= advised.step_ms_high and advised.step_ms_low <= row.step_ms_high for row in level
    )
    # Where the link is known to be no limit, further hosts only add to the price.
    fast = replace(predictor, cluster=replace(cluster, bytes_per_second=1e12, is_measured=True))
    assert any(re.match(r"It is more efficient than .*byteps \+hosts", line) for line in _remarks(fast, fast))


@pytest.mark.parametrize(("server_cost", "server_hosts"), [(1, 0), (0.1, 16)])
def test_extra_hosts_are_advised_only_when_they_are_cheap(tmp_path, server_cost, server_hosts):
    printed, _ = predict(f"model=vgg16 speed=220 link=1gbit nodes=16 server_cost={server_cost}", tmp_path)
    assert ("servers=32 with 16 extra hosts" in printed.splitlines()[0]) == bool(server_hosts)


@pytest.mark.parametrize(("batch_size", "accumulate"), [(32, 1), (1024, 1), (2, 1), (64, 4)])
def test_speed_holds_for_the_batch_asked_about(tmp_path, batch_size, accumulate):
    released = ROOT / "tests/fixtures/records/9c6d46b/unbroken"
    line = f"{released} speed=200 batch_size={batch_size} accumulate={accumulate} link=100gbit"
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


def test_the_least_accumulation_that_reaches_the_target_is_advised(tmp_path):
    line = "model=payload mb=100 speed=350 link=10gbit nodes=4"
    least = int(re.search(r"accumulate=(\d+) reaches 90%", predict(line, tmp_path)[0])[1])
    for accumulate in (least // 2, least):
        table = predict(f"{line} accumulate={accumulate}", tmp_path)[1].query(
            "nodes == 4 and variant == 'ddp'"
        )
        assert (table["efficiency"].item() >= 0.9) == (accumulate == least)
    hopeless = predict("model=payload mb=10000 speed=350 link=1gbit nodes=4", tmp_path)[0]
    assert "no accumulation within reason reaches 90%" in hopeless
    assert "Two nodes keep under 50%" in hopeless


def test_several_links_give_what_each_gives_alone(tmp_path):
    line = "model=resnet50 speed=350 nodes=8 link="
    printed, both = predict(f"{line}100GbE,10gbit", tmp_path)
    alone = pd.concat([predict(f"{line}{link}", tmp_path)[1] for link in ("100gbit", "10gbit")])
    assert both.equals(alone.reset_index(drop=True))
    assert re.findall(r"^On 8 nodes with (\w+)", printed, re.MULTILINE) == ["10gbit", "100gbit"]
    fast, slow = both.query("advised and nodes == 8")["samples_per_second"]
    assert f"{fast / slow:.2f} times as fast" in printed


def steps_on_four_nodes(line, folder):
    return predict(line, folder)[1].query("nodes == 4").set_index("variant")["step_ms"]


@pytest.mark.parametrize(("fabric", "crossing"), [("emulated", {"bucketed"}), ("tcp", set())])
def test_with_clipping_only_bucketed_crosses_and_only_over_gloo(tmp_path, fabric, crossing):
    line = f"model=resnet18 speed=24 link=400mbit nodes=4 fabric={fabric}"
    free, clipped, kept = (
        steps_on_four_nodes(f"{line} {key}", tmp_path) for key in ("", "clip=1", "cross_barrier=false")
    )
    assert set(kept.index[free < kept]) == {"bucketed", "byteps", "byteps +hosts"}
    assert set(kept.index[clipped < kept]) == crossing
    assert (free <= clipped).all()


@pytest.mark.parametrize(
    ("keys", "crosses"),
    [
        ({"reduction": "native"}, True),
        ({"reduction": "unordered"}, True),
        ({"reduction": "ordered"}, True),
        ({"reduction": "exact"}, False),
        ({"reduction": "native", "clip": 1.0}, False),
        ({"reduction": "ordered", "clip": 1.0}, True),
    ],
)
def test_a_runs_keys_decide_whether_bucketed_crosses_over_nccl(tmp_path, keys, crosses):
    shutil.copytree(ROOT / "tests/fixtures/records/9c6d46b/unbroken", tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["config"] |= keys
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    timeline = known_profile("resnet18").with_batch(32).at(24, 1).timeline
    (tmp_path / "run/timeline.json").write_text(json.dumps(asdict(timeline)))
    line = "run link=400mbit fabric=tcp nodes=4"
    given, kept = (steps_on_four_nodes(f"{line} {key}", tmp_path) for key in ("", "cross_barrier=false"))
    assert (given["bucketed"] < kept["bucketed"]) == crosses


def test_ddp_gets_buckets_that_cut_even_a_tiny_gradient(tmp_path):
    table = predict("model=convnet speed=154 link=5mbit fabric=emulated", tmp_path)[1]
    assert table.query("nodes == 4 and variant == 'ddp'")["bucket_mb"].item() * 2**20 < 4 * 21_840


def test_it_says_how_to_take_home_only_the_backends_that_parallelize_has(tmp_path):
    call = 'bench.parallelize(model, optimizer, backend="{}")'
    printed = predict("model=resnet18 speed=24 link=400mbit fabric=emulated nodes=4", tmp_path)[0]
    assert "backend=bucketed" in printed.splitlines()[0]
    assert call.format("bucketed") in printed
    printed = predict("model=vgg16 speed=220 link=1gbit nodes=16 server_cost=0.1", tmp_path)[0]
    assert call.format("byteps") in printed
    assert "nothing from extra hosts" in printed
    assert "parallelize" not in predict("model=resnet50 speed=350 link=100gbit", tmp_path)[0]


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


def test_the_link_within_a_node_is_judged_on_the_nodes_asked_about_and_only_if_it_was_assumed(tmp_path):
    line = "model=payload mb=500 speed=2000 link=3200gbit fabric=rdma"
    (tmp_path / "at.csv").write_text("nodes,ranks,batch_size\n4,32,32\n")
    assert "link within a node limits" in predict(f"{line} at=at.csv", tmp_path)[0]
    (tmp_path / "one_node.txt").write_text(re.sub(r" on n\d ", " on n0 ", output()))
    assert "taken to be PCIe's" not in predict(f"{line} measured=one_node.txt", tmp_path)[0]


def test_a_range_is_wide_only_while_the_exchange_matters_and_is_unmeasured(tmp_path):
    def width(line):
        printed, table = predict(f"{line} node_speed=2800 gpus=8 batch_size=64 nodes=16", tmp_path)
        row = table.query("advised and nodes == 16").iloc[0]
        found = (row["step_ms_high"] - row["step_ms_low"]) / row["step_ms"]
        assert f"spans {found:.0%} of the step" in printed
        return found, printed

    assert width("model=resnet50 link=25gbit accumulate=64")[0] < 0.1
    unmeasured, printed = width("model=resnet50 link=25gbit")
    # The test finds what the prediction had expected of that link.
    constants = Calibration.read(ON_GPUS).constants
    busbw = 1e-9 / (8 / 25e9 / constants.ring_share + constants.tcp_seconds_per_byte)
    (tmp_path / "nccl.txt").write_text(output(busbw=busbw))
    measured = width("model=resnet50 measured=nccl.txt")[0]
    promised = float(printed.partition("it would span about ")[2].partition("%")[0]) / 100
    assert unmeasured > 3 * measured
    assert promised == pytest.approx(measured, abs=0.03)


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
    status, printed = run_here("predict", *line.split(), cwd=tmp_path)
    assert (status, fix in printed) == (2, True), printed
