"""What the launcher records of a run's steps: their split, their trace, shifts and disturbance."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from reporting import steps_with
from support import run_command

from bench.config.hydra_config import compose
from bench.launch import recording
from bench.launch.deployment import deploy_locally
from bench.launch.prepare import prepare
from bench.launch.recording import closing_record, opening_record
from bench.records import (
    PHASES,
    Status,
    read_record,
)
from bench.report import speed, summary
from bench.report.columns import sweep_table
from bench.report.runs import DISTURBED, Repeats, Run


def closed(line, steps):
    spec = prepare(compose(line.split()))
    with deploy_locally(spec) as deployment:
        record = opening_record(spec, deployment, {})
    return closing_record(
        spec, record, {"status": Status.OK}, steps.assign(epoch=0, loss=1.0, samples=7, timed=1)
    )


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
    (row,) = sweep_table([Run(Path(), record)]).text.to_dict("records")
    assert (row["samples/s"], row["sustained"]) == ("0.700", "0.350")
    assert re.findall(r"([\d.]+) samples/s", summary._speed(Run(Path(), record))) == ["0.700", "0.350"]


@pytest.mark.parametrize(
    ("line", "varies"),
    [
        ("nodes=3 reduction=unordered", True),
        ("nodes=2 reduction=unordered", False),
        ("nodes=3", False),
        ("nodes=3 reduction=exact", False),
    ],
)
def test_weights_that_vary_between_launches_are_said_to(line, varies):
    notes = closed(f"backend=byteps {line}", steps_with()).notes
    assert any("reduction=ordered" in note for note in notes) == varies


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


@pytest.mark.quick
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


@pytest.mark.exhaustive
def test_a_run_beside_busy_programs_has_a_note_and_a_caveat(tmp_path, monkeypatch):
    """All share one core. Whatever else the machine is doing can only add to the wait."""
    monkeypatch.setattr(recording, "disturbance", speed.disturbance)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        line = "backend=serial nodes=1 steps=40 check=none dataset.test_samples=0 out=run"
        status, printed = run_command(*line.split(), cwd=tmp_path)
    finally:
        os.sched_setaffinity(0, allowed)
        for process in busy:
            process.kill()
            process.wait()
    assert (status, "Other programs disturbed this run" in printed) == (0, True), printed
    assert Repeats([Run(tmp_path / "run", read_record(tmp_path / "run"))]).caveat == DISTURBED
