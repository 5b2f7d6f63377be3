"""Each packaged study at a tiny size, and its claims when they should not hold."""

import itertools
from dataclasses import replace

import pandas as pd
import pytest

from bench.config.links import rate_of
from bench.config.request import Request
from bench.launch import recording
from bench.records import MeasuredLink, read_record
from bench.report.runs import Run
from bench.studies import equivalence, scaling


@pytest.mark.quick
def test_sharding_sets_each_backends_memory_beside_ddps(study, outcome, own_lines):
    status, _ = study(own_lines("sharding", "backend=ddp,fsdp nodes=2 steps=2"))
    table = outcome.tables["memory"]
    assert (status, table["backend"]) == (0, ["ddp", "fsdp"])
    assert table["needed MB"] == pytest.approx([4 * 0.08736, 2 * 0.08736])


def test_faults_sets_each_verdict_beside_the_loss_curve(study, outcome, tmp_path):
    (tmp_path / "experiment").mkdir()
    lines = "[backend=serial, 'fault=sum_not_mean backend=allreduce', 'fault=none,sum_not_mean,hidden_fp16']"
    (tmp_path / "experiment/few.yaml").write_text(
        f"# @package _global_\nexperiment: {{name: faults, quick: {lines}}}"
    )
    status, _ = study(f"--config-dir {tmp_path} experiment=few steps=20 nodes=4")
    table = pd.read_csv(tmp_path / "by_fault.csv", index_col="fault")
    assert (status, len(pd.read_csv(tmp_path / "faults.csv"))) == (0, 4)
    assert table.loc["sum_not_mean", ["backend", "right in"]].tolist() == ["ddp", "2 of 2 runs"]
    assert table["cause"].to_dict() == {
        "none": "-",
        "sum_not_mean": "gradient_scale",
        "hidden_fp16": "precision_loss",
    }
    rows = {row["fault"]: row for row in outcome.tables["by_fault"].rows}
    assert table["curve at 10%"]["sum_not_mean"] == f"at step {rows['sum_not_mean']['curve at 10%'].step:d}"
    assert (rows["hidden_fp16"]["curve at 1%"].step, table["curve at 1%"]["hidden_fp16"]) == (None, "silent")
    assert outcome.holding == [True, True]


@pytest.mark.exhaustive
def test_equivalence_draws_its_band(study, outcome, tmp_path):
    status, _ = study("experiment=equivalence model=convnet steps=3 nodes=3 optimizer=sgd global_batch=24")
    assert status == 0
    (row,) = outcome.tables["equivalence"].rows
    assert (row["runs"], row["different"], outcome.holding) == (6, 0, [True] * 3)
    assert (tmp_path / "equivalence.png").stat().st_size > 10_000


@pytest.mark.exhaustive
def test_exact_shows_one_hash_and_its_cost(study, tmp_path):
    status, _ = study("experiment=exact model=convnet steps=6 nodes=2 global_batch=24")
    hashes = pd.read_csv(tmp_path / "hashes.csv").groupby("reduction")["2 ranks"]
    assert status == 0
    assert (hashes.count()["exact"], hashes.nunique()["exact"]) == (4, 1)
    assert pd.read_csv(tmp_path / "costs.csv")["bytes"].tolist() == pytest.approx([2], abs=0.02)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param("experiment=equivalence backend=ddp fault=divide_twice", marks=pytest.mark.exhaustive),
        "experiment=exact backend=ddp reduction=exact fault=divide_twice",
        pytest.param(
            "experiment=faults backend=ddp fault=sum_not_mean check=none clip=1 decay=none "
            "dataset=mnist_sample dataset.samples=99",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_claim_that_does_not_hold_exits_4(study, line):
    status, printed = study(f"{line} model=convnet optimizer=sgd steps=2 nodes=2 global_batch=64")
    assert status == 4
    assert "DOES NOT HOLD" in printed


@pytest.fixture
def however_slow(monkeypatch):
    """For tests of the arithmetic, which a busy machine must not keep from being done."""
    monkeypatch.setattr(recording, "_shortfalls", lambda *_: ())


@pytest.mark.exhaustive
def test_no_efficiency_is_given_for_a_pace_that_the_machine_cannot_keep(study, outcome):
    line = "experiment=scaling backend=serial,ddp nodes=1 nproc_per_node=1 global_batch=null repeats=1"
    status, printed = study(f"-m {line} link=1gbit paced_speed=1e9 steps=5 backend.bucket_mb=1")
    assert status == 4
    assert outcome.tables["scaling"]["efficiency"] == ["none: the emulation fell short"]
    assert "Paced compute took" in printed


@pytest.mark.exhaustive
def test_scaling_gives_efficiency_against_one_plain_process_or_says_why_not(study, tmp_path, however_slow):
    (tmp_path / "experiment").mkdir()
    lines = [
        "backend=serial nodes=1 global_batch=null,64",
        "backend=ddp global_batch=null,64",
        "backend=byteps_ddp nproc_per_node=[2,1]",
    ]
    text = f"{{paced: true, paced_speed: 2000, steps: 5, experiment: {{name: scaling, quick: {lines}}}}}"
    (tmp_path / "experiment/few.yaml").write_text(text)
    status, _ = study(f"--config-dir {tmp_path} experiment=few launcher=emulated link=100mbit")
    table = pd.read_csv(tmp_path / "scaling.csv")
    seconds = [read_record(path.parent).step_seconds for path in sorted(tmp_path.glob("*/run.json"))]
    assert status == 0
    assert table["scaling"].tolist() == ["weak", "strong", "weak"]
    weak, strong = seconds[0] / seconds[2], seconds[1] / (2 * seconds[3])
    assert table["efficiency"].tolist() == [
        f"{weak:.2f}",
        f"{strong:.2f}",
        "none: no reduction in the node",
    ]
    assert (tmp_path / "scaling.png").exists()


@pytest.mark.exhaustive
def test_the_full_scaling_study_has_the_whole_grid_in_three_launches():
    found = [
        one.config for one in Request.of(["experiment=scaling", "size=full"], False, None).resolved().variants
    ]
    weak = {
        (c.model.name, c.backend.name, c.ranks_per_node) for c in found if not (c.global_batch or c.servers)
    }
    layouts = [(1,) * 2, (1,) * 4, (1,) * 8, (2, 2), (4, 4)]
    backends = ["allreduce", "ddp", "horovod", "bucketed", "byteps"]
    assert weak >= {*itertools.product(["convnet", "resnet18", "resnet50"], backends, layouts)}
    extras = ["zero", "fsdp", "deepspeed", "ddp_fp16"]
    assert weak >= {*itertools.product(["resnet18", "transformer"], extras, layouts[:2])}
    assert {config.repeats for config in found} == {3}
    assert len({(c.model.name, round(rate_of("link", c.link) / c.paced_speed)) for c in found}) == 4


def test_scaling_gives_the_wires_limit_and_names_who_leads_beyond_the_launches_range(launches, tmp_path):
    link = {"host": "node0", "bits_per_second": 1e6, "delay": 0, "round_trip": 0}
    link |= {"achieved_up": 1e6, "achieved_down": 1e6}
    speeds = {"ddp": [100, 110, 120], "bucketed": [115, 125, 130], "allreduce": [60, 70, 114]}
    launches("in", [200] * 3, of="serial")  # 0.32 s a step, as `launches` has it
    for backend, each in speeds.items():
        launches("in", each, backend=backend)
    launches("in", [190] * 3, of="lossy")
    runs = runs_in(tmp_path / "in")
    runs = [replace(run, record=replace(run.record, links=[MeasuredLink(**link)] * 2)) for run in runs]
    tables = scaling.scaling(runs, tmp_path).tables
    assert tables["winners"]["fastest"] == ["bucketed and ddp at 2\N{MULTIPLICATION SIGN}1"]
    # Two ranks each send convnet's 21,840 floats, in frames of 1,514 bytes that carry 1,448.
    limit = pytest.approx(0.32 / (21_840 * 32 / 1e6 * 1514 / 1448))
    limits = dict(zip(tables["scaling"]["backend"], tables["scaling"]["wire's limit"], strict=True))
    assert limits == {"ddp": limit, "bucketed": limit, "allreduce": limit, "ddp_fp16": None}


def runs_in(folder):
    return [Run(path.parent, read_record(path.parent)) for path in sorted(folder.glob("*/run.json"))]


@pytest.mark.parametrize(("speed", "holds"), [(99, False), (125, True)])
def test_scaling_claims_that_bucketed_is_no_slower_than_ddp(launches, tmp_path, speed, holds):
    launches("in", [200], of="serial")
    launches("in", [100])
    launches("in", [speed], backend="bucketed", ordered=True)
    claim = scaling.rivals(runs_in(tmp_path / "in"), tmp_path).claims[-1]
    assert (claim.holds, f"no slower than DDP: {speed / 100:.2f} to" in claim.text) == (holds, True)


@pytest.mark.parametrize(("weights", "holding"), [(None, [True] * 3), ("0" * 64, [True, True, False])])
def test_only_sums_in_rank_order_must_end_with_serials_hash(launches, tmp_path, weights, holding):
    for backend in ("serial", "bucketed", "ddp"):
        launches("in", [100], backend=backend, ordered=backend != "ddp")
    serial, ours, ddp = runs_in(tmp_path / "in")
    ddp = replace(ddp, record=replace(ddp.record, weights_sha256="1" * 64))
    ours = replace(ours, record=replace(ours.record, weights_sha256=weights or ours.record.weights_sha256))
    assert [claim.holds for claim in equivalence.ordered([serial, ours, ddp], tmp_path).claims] == holding


def test_a_layout_that_is_only_slowed_down_joins_the_others_row(study, own_lines, tmp_path, however_slow):
    lines = [
        f"backend={backend} link={rate}mbit paced_speed={speed}"
        for nodes, rate, speed in [(2, 20, 640), (3, 10, 320), (4, 20, 320)]
        for backend in ("serial nodes=1", f"ddp nodes={nodes}")
    ]
    study(f"{own_lines('scaling', *lines[:4], lines[5])} repeats=1 steps=5")
    grid = pd.read_csv(tmp_path / "grid.csv", na_values="-").filter(regex=r"1$")
    assert grid.notna().to_numpy().tolist() == [[True, True, False], [False, False, True]]


def test_collectives_gives_bandwidth_and_the_share_of_the_limit(study, tmp_path, however_slow):
    status, _ = study("experiment=collectives model.mb=1 backend=allreduce nodes=4 steps=5 link=100mbit")
    (row,) = pd.read_csv(tmp_path / "collectives.csv").to_dict("records")
    (seconds,) = (
        pd.read_csv(next(tmp_path.glob("000*/steps.csv"))).query("timed == 1").eval("seconds - least_compute")
    )
    assert (status, row["wrong"], row["verdict"]) == (0, 0, "equivalent")
    assert (row["algbw MB/s"], row["busbw MB/s"]) == pytest.approx((1 / seconds, 1.5 / seconds), abs=0.006)
    assert row["of the limit"] == f"{0.12 / seconds:.0%}"
