"""The split of a step, the trace, and shifts in speed."""

import dataclasses
import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import run_command

from bench.config.compose import compose
from bench.launch.deployment import deploy_locally
from bench.launch.prepare import prepare
from bench.launch.recording import closing_record, opening_record
from bench.records import PHASES, Shift, Status, read_record
from bench.report import summary, sweeps
from bench.report.pair import Pair
from bench.report.runs import Repeats, Run, conflicts
from bench.report.step_times import Hosts, find_shift, find_straggler

NODES = ["node0", "node0", "node1", "node1"]
REAL, EMULATED, LOOPBACK = Hosts(NODES, True, False), Hosts(NODES, True, True), Hosts(NODES, False, True)


def steps_with(*changes, at=25, count=60, seed=0):
    """Steps of 10 ms of compute and 5 of exchange, with noise and a few that are far slower."""
    random = np.random.RandomState(seed)
    least, behind, exchange = (mean * random.lognormal(0, 0.1, count) for mean in (0.009, 0.001, 0.005))
    exchange[random.randint(count, size=3)] *= 10
    wait = np.zeros(count)
    for change in changes:
        {"compute": least, "rank": behind, "network": exchange, "wait": wait}[change][at:] += 0.015
    frame = pd.DataFrame(dict.fromkeys(PHASES, 0.0) | {"backward": least + behind, "exchange": exchange})
    return frame.assign(
        step=np.arange(count) + 3,
        seconds=least + behind + exchange,
        least_compute=least,
        slowest_rank=2,
        cpu_wait=wait,
    )


@pytest.mark.parametrize("at", [6, 25, 54])
@pytest.mark.parametrize("cause", ["network", "compute", "rank"])
@pytest.mark.parametrize("hosts", [REAL, EMULATED])
def test_a_shift_is_found_at_its_step_with_its_cause(cause, at, hosts):
    shift = find_shift(steps_with(cause, at=at), hosts)
    assert (shift.step, shift.cause, shift.rank) == (at + 3, cause, 2 if cause == "rank" else None)
    assert shift.seconds_after / shift.seconds_before == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize(
    ("changes", "hosts", "cause"),
    [
        (["network"], LOOPBACK, "unknown"),
        (["network", "compute"], REAL, "unknown"),
        (["network", "wait"], EMULATED, "unknown"),
        (["rank", "wait"], LOOPBACK, "unknown"),
        (["rank", "wait"], REAL, "rank"),  # there it is that host's cores which are busy
        (["rank"], LOOPBACK, "rank"),
    ],
)
def test_a_cause_is_named_only_if_it_is_singled_out(changes, hosts, cause):
    assert find_shift(steps_with(*changes), hosts).cause == cause


def test_a_recovery_is_a_shift_too():
    shift = find_shift(steps_with("network").iloc[::-1].assign(step=range(60)), REAL)
    assert (shift.step, shift.cause) == (35, "network")


def test_noise_and_single_slow_steps_are_no_shift():
    assert not any(find_shift(steps_with(seed=seed, count=10 + seed), REAL) for seed in range(200))


def test_a_rank_is_a_straggler_only_if_it_stands_out():
    slow = steps_with("rank", at=0)
    found = find_straggler(slow, REAL)
    assert (found.rank, found.host, found.ratio) == (2, "node1", pytest.approx(25 / 9, rel=0.05))
    assert find_straggler(steps_with(), REAL) is None  # always the slowest, but by a ninth
    assert find_straggler(steps_with("network", at=0), REAL) is None
    assert find_straggler(slow.assign(slowest_rank=[0, 1, 2] * 20), REAL) is None
    assert find_straggler(slow[:4], REAL) is None
    assert find_straggler(slow.assign(seconds=1.0), REAL) is None  # the step hardly waits for it
    assert find_straggler(slow.drop(columns="cpu_wait"), LOOPBACK) is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "unknown"),
        ("launcher=emulated link=1gbit", "network"),
        ("launcher=emulated link=1gbit nodes=1", "unknown"),
    ],
)
def test_the_network_is_blamed_only_where_there_is_one(line, cause):
    record = closed(line, steps_with("network"))
    assert record.shift.cause == cause
    assert ("network" in summary.format_run(Run(Path(), dataclasses.replace(record, steps=0)))) == (
        cause == "network"
    )


def test_a_step_that_is_slow_once_in_ten_lowers_the_sustained_speed_and_not_the_median():
    record = closed("", steps_with().assign(seconds=[10.0] * 9 * 6 + [110.0] * 6))
    assert (record.samples_per_second, record.sustained_samples_per_second) == (0.7, 0.35)
    (row,) = sweeps.sweep_table([Run(Path(), record)]).text.to_dict("records")
    assert (row["samples/s"], row["sustained"]) == ("0.700", "0.350")
    assert re.findall(r"([\d.]+) samples/s", summary._speed(Run(Path(), record))) == ["0.700", "0.350"]


def closed(line, steps):
    spec = prepare(compose(line.split()))
    with deploy_locally(spec) as deployment:
        record = opening_record(spec, deployment, {})
    return closing_record(
        spec, record, {"status": Status.OK}, steps.assign(epoch=0, loss=1.0, samples=7, timed=1)
    )


def test_a_note_on_one_launch_of_several_names_it(real):
    record = dataclasses.replace(read_record(real / "ddp"), notes=["Of all."], shift=None, straggler=None)
    old = dataclasses.replace(record, shift=Shift(5, "network", None, 1, 2))  # as 1a064ee wrote on loopback
    runs = [Run(Path(f"00{n}"), launch) for n, launch in enumerate([record, old, record])]
    of_all, of_one = summary.notes(runs)
    assert (of_all, of_one.splitlines()[0], "network" in of_one) == (
        "ddp\n  Of all.",
        "ddp (only 001)",
        False,
    )


def test_identical_runs_of_one_workload_with_other_weights_are_never_shown_in_silence(real):
    ddp, seed = (Run(real / name, read_record(real / name)) for name in ("ddp", "seed"))
    config = ddp.record.config | {"backend": ddp.record.config["backend"] | {"name": "serial"}}
    same, other = (
        Run(ddp.folder, dataclasses.replace(ddp.record, config=config, weights_sha256=digest))
        for digest in (ddp.record.weights_sha256, "0" * 64)
    )
    assert not conflicts([ddp, seed, same])
    assert f"ddp; serial\n  {summary.CONFLICT}" in summary.notes([ddp, other])
    assert not Pair(Repeats([ddp]), Repeats([other])).same_model()[0]


@pytest.mark.parametrize(
    ("line", "varies"), [("nodes=3", True), ("nodes=2", False), ("nodes=3 reduction=exact", False)]
)
def test_weights_that_vary_between_launches_are_said_to(line, varies):
    notes = closed(f"backend=byteps {line}", steps_with()).notes
    assert any("reduction=exact" in note for note in notes) == varies


@pytest.mark.parametrize("backend", ["ddp", "byteps_ddp"])
def test_waiting_for_a_slow_rank_is_that_ranks_compute_and_the_others_exchange(train, backend):
    """Both wrappers wait inside backward(). A sleep is never short, so these bounds hold on any machine."""
    workload = prepare(compose(["dataset.test_samples=0"])).workload

    class SlowOnRank1(type(workload)):
        def load(self, batch):
            if batch.rank == 1:
                time.sleep(0.3)
            return super().load(batch)

    run = train(f"backend={backend} steps=5 check=none", workload=SlowOnRank1(**vars(workload)))
    assert run.record.slowest_rank == 1
    assert run.record.phases["data"]["p50"] >= 0.3
    assert (run.steps[list(PHASES)].sum(axis=1) <= run.steps["seconds"] * (1 + 1e-9)).all()
    events = pd.DataFrame(json.loads((run.folder / "trace.json").read_text())["traceEvents"]).query(
        "ph == 'X'"
    )
    waiting = events.query("pid == 1").groupby("name")["dur"].sum()
    assert waiting["exchange"] > waiting["backward"]
    for _, track in events.groupby("pid"):
        is_step = track["name"].str.startswith("step")
        assert track[is_step]["name"].tolist() == [f"step {step}" for step in range(5)]
        laps = track[~is_step]
        assert ((laps["ts"] + laps["dur"]).to_numpy()[:-1] <= laps["ts"].to_numpy()[1:]).all()


def test_repeats_interleave_independent_launches_and_give_one_row_each(tmp_path):
    status, printed = run_command(
        *["-m", "backend=ddp,bucketed", "repeats=2", "steps=6", "out=out", "dataset.test_samples=0"],
        cwd=tmp_path,
    )
    order = [path.parent.name.partition("=")[2] for path in sorted(tmp_path.glob("out/*/run.json"))]
    assert (status, order) == (0, ["ddp", "bucketed", "bucketed", "ddp"])
    rows = [line for line in printed.splitlines() if line.startswith(("ddp ", "bucketed "))]
    assert len(rows) == 2
    assert rows[1].strip().endswith(("no detectable difference", "times as fast"))
    assert all("identical" in row and "[" in row for row in rows)


def test_an_idle_rank_does_not_count_as_the_quickest(train):
    steps = train("nodes=3 global_batch=64 paced=true paced_speed=320 steps=2").steps
    assert (steps["least_compute"] >= 0.099).all()
