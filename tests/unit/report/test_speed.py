"""What a run's steps say: shifts, stragglers, disturbance, and samples over time."""

from dataclasses import replace

import pandas as pd
import pytest
from reporting import edit, steps_with

from bench.records import read_record
from bench.report import speed
from bench.report.runs import Run
from bench.report.speed import Hosts, find_shift, find_straggler

NODES = ["node0", "node0", "node1", "node1"]
REAL, EMULATED, LOOPBACK = Hosts(NODES, True, False), Hosts(NODES, True, True), Hosts(NODES, False, True)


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


def periodic_steps(count, period, untimed):
    """A step takes 10 ms, and 80 ms more when it exchanges, as the last of each period does."""
    steps = pd.DataFrame({"step": range(count), "epoch": 0, "loss": 1.0, "lr": 0.1, "samples": 64})
    steps["checked"] = steps["step"].isin([0, 1, 2, *untimed]).astype(int)
    optimizer = 0.001 + 0.08 * (steps["step"] % period == period - 1)
    return steps.assign(
        timed=1 - steps["checked"], exchange=0.0, optimizer=optimizer, seconds=0.009 + optimizer
    )


@pytest.mark.parametrize(
    ("count", "period", "untimed"),
    [(40, 8, [39]), (21, 8, [20]), (90, 30, [29, 30, 59, 60, 89]), (16, 8, [7, 8, 15]), (9, 2, [8])],
)
def test_a_method_pays_for_its_exchange_once_a_period_whichever_steps_are_timed(
    launches, count, period, untimed
):
    """The record is an early one, whose stored speed missed the exchange."""
    folder = launches("in", [6400])
    config = read_record(folder).config
    config["backend"] |= {"name": "custom", "factory": "methods:LocalSGD"}
    edit(folder, config=config, steps=count, disturbance=None)
    periodic_steps(count, period, untimed).to_csv(folder / "steps.csv", index=False)
    assert Run(folder, read_record(folder)).speed == pytest.approx(64 / (0.01 + 0.08 / period))


@pytest.mark.parametrize(
    ("wait", "cores_of_others", "facts", "share"),
    [
        (0.074, 1.6, {}, 74 / 91),
        (0.074, 1.6, {"crowded": True}, 74 / 91),
        (0.074, 0.02, {}, 0),  # its own threads had the cores
        (0.0, 6.0, {}, 0),  # there were cores enough for all
        (0.091, 1.6, {}, 0),  # the kernel does not tell the wait
        (0.074, None, {}, 74 / 91),
        (0.074, None, {"crowded": True}, 0),
        (0.05, None, {"server_hosts": [2]}, 0),
    ],
)
def test_waiting_for_other_programs_is_told_from_waiting_for_its_own_ranks(
    stored, wait, cores_of_others, facts, share
):
    record = read_record(stored / "ddp")
    record = replace(record, environment=record.environment | {"crowded": False} | facts)
    timed = pd.DataFrame({"seconds": [0.091] * 5, "cpu_wait": wait})
    assert speed.disturbance(record, timed, cores_of_others) == pytest.approx(share)
