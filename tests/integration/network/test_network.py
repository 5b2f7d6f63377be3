"""The command `network`, and the test of the links after a slow run, with real ranks on emulated links."""

import itertools
import json

import pytest
import torch.distributed as dist
from support import exhaustive, run_command

from bench.launch import network_test
from bench.network import compute
from bench.report.summary import format_run
from bench.studies.benchmarks.diagnoses import Defect, measured_with
from bench.system.patching import around

EMULATED = "launcher=emulated out=out"
SLOWED = "model=payload model.mb=0.1 launcher=emulated nodes=4 link=50mbit steps=20 check=none"
SLOWED += " link_changes=[{step:12,host:2,link:4mbit}]"


def test_the_command_names_a_slow_link_and_a_delayed_host(tmp_path):
    line = f"network {EMULATED} nodes=4 link=[40mbit,40mbit,10mbit,40mbit] link_delay=[0ms,5ms,0ms,0ms]"
    status, printed = run_command(*line.split(), cwd=tmp_path)
    record = json.loads((tmp_path / "out/network.json").read_text())
    assert (status, record["format_version"], len(record["hosts"])) == (4, 1, 4), printed
    found = [(o["host"], o["name"], o["what"]) for o in record["outliers"]]
    assert found == [(2, "node2", "link"), (1, "node1", "latency")]
    assert "node2 (host 2) sends and receives at 0." in printed
    assert "Compute can't be judged: the hosts share cores." in printed
    assert record["hosts"][2]["send_bits_per_second"] < 11e6
    assert record["hosts"][1]["latency"] > 0.005
    factors = {(row["collective"], round(row["busbw"] / row["algbw"], 9)) for row in record["collectives"]}
    assert factors == {("all_reduce", 1.5), ("all_gather", 0.75), ("reduce_scatter", 0.75)}
    assert {row["wrong"] for row in record["collectives"]} == {0}
    assert (tmp_path / "out/network.png").stat().st_size
    assert run_command(*line.split(), cwd=tmp_path)[0] == 2


@pytest.mark.parametrize(
    ("faults", "layout"),
    [
        ({Defect("receive", 1), Defect("compute", 2)}, "nproc_per_node=1"),
        exhaustive({Defect("send", 0)}, "nproc_per_node=[2,3,2]"),
        exhaustive(set(), "nproc_per_node=2"),
    ],
)
def test_real_ranks_find_just_the_faults(faults, layout):
    assert set(map(Defect.of, measured_with(faults, 3, layout, "link=20mbit").outliers)) == faults


@pytest.mark.parametrize(
    ("at_first", "later", "slow_ranks"),
    [([3, 2], [3, 3], []), ([3, 2], [3, 2], [1]), ([2.3, 2], [3, 2], [1])],
)
def test_a_passing_slowdown_neither_names_a_rank_nor_hides_one(tmp_path, at_first, later, slow_ranks):
    def with_made_up_speeds():
        tries = itertools.count()
        compute.flops = lambda _: (at_first if next(tries) < 3 else later)[dist.get_rank()]
        network_test.measure_collectives = lambda *_: []
        network_test._why_not_compute = lambda _: None

    run_command("network", "device=cpu", "out=out", cwd=tmp_path, before=with_made_up_speeds)
    outliers = json.loads((tmp_path / "out/network.json").read_text())["outliers"]
    assert [outlier["rank"] for outlier in outliers] == slow_ranks


def test_wrong_elements_are_counted(tmp_path):
    def corrupt():
        @around(dist, "all_reduce")
        def _(original, tensor, **named):
            original(tensor, **named)
            if tensor.dim() == 2 and dist.get_rank() == 1:
                tensor[0, :3] += 1

    status, printed = run_command(*f"network {EMULATED} link=20mbit".split(), cwd=tmp_path, before=corrupt)
    rows = json.loads((tmp_path / "out/network.json").read_text())["collectives"]
    wrong = {(row["collective"], row["wrong"]) for row in rows}
    assert (status, wrong) == (3, {("all_reduce", 3), ("all_gather", 0), ("reduce_scatter", 0)})
    assert "Bandwidth and latency can't be judged: between two hosts" in printed


@pytest.mark.exhaustive
def test_a_run_that_a_link_slows_down_names_that_host(train):
    run = train(SLOWED)
    assert (run.record.shift.cause, run.record.shift.host) == ("network", "node2")
    assert "node2 (host 2) sends and receives at 0." in format_run(run)


def test_a_run_stands_if_the_test_after_it_fails(train, monkeypatch):
    monkeypatch.setattr(network_test, "measure_links", lambda *_: 1 / 0)
    record = train(SLOWED).record
    assert (record.status, record.shift.cause, record.shift.host) == ("ok", "network", None)
    assert any("after the run failed" in note and "ZeroDivisionError" in note for note in record.notes)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("backend=byteps", "Leave backend out"),
        ("nodes=1", "two ranks or more"),
        ("link=1gbit", "launcher=emulated"),
        ("nodse=3", "nodes"),
        ("nodes=2,3", "one value"),
    ],
)
def test_bad_input_names_the_fix(tmp_path, line, fix):
    status, printed = run_command("network", *line.split(), cwd=tmp_path)
    assert (status, fix in printed, list(tmp_path.iterdir())) == (2, True, [])
