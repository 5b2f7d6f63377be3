"""The split of a step, the trace, and shifts in speed."""

import json
import time

import numpy as np
import pandas as pd
import pytest
from support import run_command

from bench.analysis.steps import find_shift
from bench.config.compose import compose
from bench.launch.job import prepare
from bench.records import PHASES


def steps_with(change=None, at=25, count=60, seed=0):
    """Steps of 10 ms of compute and 5 of exchange, with noise and a few that are far slower."""
    random = np.random.RandomState(seed)
    least, behind, exchange = (mean * random.lognormal(0, 0.1, count) for mean in (0.009, 0.001, 0.005))
    exchange[random.randint(count, size=3)] *= 10
    if change:
        {"compute": least, "rank": behind, "network": exchange}[change][at:] += 0.015
    frame = pd.DataFrame(dict.fromkeys(PHASES, 0.0) | {"backward": least + behind, "exchange": exchange})
    return frame.assign(
        step=np.arange(count) + 3, seconds=least + behind + exchange, least_compute=least, slowest_rank=2
    )


@pytest.mark.parametrize("at", [6, 25, 54])
@pytest.mark.parametrize("cause", ["network", "compute", "rank"])
def test_a_shift_is_found_at_its_step_with_its_cause(cause, at):
    shift = find_shift(steps_with(cause, at))
    assert (shift.step, shift.cause, shift.rank) == (at + 3, cause, 2 if cause == "rank" else None)
    assert shift.seconds_after / shift.seconds_before == pytest.approx(2, rel=0.15)


def test_a_recovery_is_a_shift_too():
    shift = find_shift(steps_with("network").iloc[::-1].assign(step=range(60)))
    assert (shift.step, shift.cause) == (35, "network")


def test_noise_and_single_slow_steps_are_no_shift():
    assert not any(find_shift(steps_with(seed=seed, count=10 + seed)) for seed in range(200))


@pytest.mark.parametrize("backend", ["ddp", "byteps_ddp"])
def test_waiting_for_a_slow_rank_is_that_ranks_compute_and_the_others_exchange(train, backend):
    """Both wrappers wait inside backward(). A sleep is never short, so these bounds hold on any machine."""
    workload = prepare(compose(["dataset.test_samples=0"])).workload

    class SlowOnRank1(type(workload)):
        def load(self, batch):
            time.sleep(0.3 * (batch.rank == 1))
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
