"""Backends are ranked by samples over time, by one rule everywhere, and never by a disturbed speed."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from support import ROOT, run_command

from bench.launch import recording
from bench.records import read_record, read_steps
from bench.report import speed, sweeps
from bench.report.collect import collect_runs
from bench.report.runs import DISTURBED, Repeats, Run
from bench.report.sections import Sections


def edit(folder, **fields):
    path = folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def rows_of(folder, table="runs"):
    with collect_runs([folder]) as found:
        return {row["backend"]: row for row in Sections(found).tables()[table].rows}


def against_the_first(folder):
    with collect_runs([folder]) as found:
        return sweeps.sweep_table(sorted(found.runs, key=lambda run: run.record.started))["against the first"]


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


def test_the_quickest_median_step_does_not_win_the_ranking_the_efficiency_or_the_comparison(
    launches, tmp_path
):
    for number in range(4):
        launches("in/a", [1000 + number], minutes=[2 * number])
        folder = launches("in/b", [1213 + number], backend="bucketed", minutes=[2 * number + 1])
        edit(folder, sustained_samples_per_second=624 + number)
    launches("in/serial", [1000] * 4, of="serial", minutes=[30] * 4)
    rows = rows_of(tmp_path / "in")
    assert (rows["ddp"]["place"], rows["bucketed"]["place"]) == ("1 of 2", "2 of 2")
    assert rows_of(tmp_path / "in", "scaling")["bucketed"]["efficiency"].median == pytest.approx(625.5 / 2000)
    assert against_the_first(tmp_path / "in")[1].median == pytest.approx(625.5 / 1001.5, rel=1e-3)
    assert "A is faster: B runs 0.62" in run_command("compare", "in/a", "in/b", cwd=tmp_path)[1]


@pytest.mark.parametrize(
    ("first", "second", "is_faster"),
    [
        ([100, 130, 80], [125, 155, 118], False),  # it wins every round, and yet the launches overlap
        ([100, 110, 80], [125, 155, 118], True),
        ([100, 101, 102, 103, 106, 107], [104, 105, 108, 109, 110, 111], True),
        ([100, 102, 104, 106, 108, 110], [101, 103, 105, 107, 109, 111], False),
    ],
)
def test_the_sweep_the_report_and_compare_give_one_answer(launches, tmp_path, first, second, is_faster):
    launches("in/a", first, minutes=range(0, 2 * len(first), 2))
    launches("in/b", second, backend="bucketed", minutes=range(1, 2 * len(first), 2))
    assert (against_the_first(tmp_path / "in")[1] != "no detectable difference") == is_faster
    assert rows_of(tmp_path / "in")["ddp"]["place"] == ("2 of 2" if is_faster else "1 of 2")
    if len(first) > 3:  # with fewer, compare asks for more
        assert ("B is faster" in run_command("compare", "in/a", "in/b", cwd=tmp_path)[1]) == is_faster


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
    real, wait, cores_of_others, facts, share
):
    record = read_record(real / "ddp")
    record = replace(record, environment=record.environment | {"crowded": False} | facts)
    timed = pd.DataFrame({"seconds": [0.091] * 5, "cpu_wait": wait})
    assert speed.disturbance(record, timed, cores_of_others) == pytest.approx(share)


def test_an_early_records_disturbed_speed_is_neither_ranked_nor_compared(launches, tmp_path):
    launches("in/a", [100, 101, 102, 103])
    folder = launches("in/b", [200, 201, 202, 50], backend="bucketed", minutes=[1] * 4)
    edit(folder, disturbance=None)
    read_steps(folder).assign(seconds=0.091, cpu_wait=0.074).to_csv(folder / "steps.csv", index=False)
    assert rows_of(tmp_path / "in")["bucketed"]["place"] == f"none: {DISTURBED}"
    assert against_the_first(tmp_path / "in")[1] == f"not ranked: {DISTURBED}"
    status, printed = run_command("compare", "in/a", "in/b", "--threshold", "5%", cwd=tmp_path)
    assert (status, "not compared, since other programs" in printed) == (1, True), printed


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


def test_a_checks_provisos_stand_wherever_its_verdict_does(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/records/9c6d46b/check", tmp_path / "in")
    script = json.loads((folder / "run.json").read_text())["script"]
    edit(folder, script=script | {"provisos": ["its stream has no end"]})
    assert run_command("report", "in", cwd=tmp_path)[0] == 0
    for name in ("checks.md", "checks.csv", "checks.json", "checks.tex", "check_notes.md"):
        assert "its stream has no end" in (tmp_path / "report" / name).read_text()
    page = (tmp_path / "report/index.html").read_text()
    assert ("equivalent, but its stream has no end</span>" in page, "with a proviso" in page) == (True, True)
    assert "its stream has no end" in sweeps.launch_table([Run(folder, read_record(folder))])["notes"][0]
