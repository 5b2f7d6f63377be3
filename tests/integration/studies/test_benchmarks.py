"""Every benchmark at a tiny size. Speeds prove nothing here, so these hold the figures' names and counts."""

import json
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
from support import ROOT

from bench.cli import main
from bench.records.benchmark import read_benchmarks
from bench.report.collect import unpacked
from bench.studies import __main__ as maintenance
from bench.studies.benchmarks.costs import sum_of_peaks
from bench.studies.publish import tables

slow = pytest.mark.exhaustive


@pytest.fixture
def command(monkeypatch, capsys):
    def command(line):
        monkeypatch.setattr(signal, "signal", lambda *_: signal.SIG_DFL)
        status = main(line.split())
        return status, "".join(capsys.readouterr())

    return command


@pytest.mark.quick
def test_a_benchmark_is_started_resumed_and_reported_as_a_study(command, own_lines, tmp_path):
    lines = ("repeats=9 -- step_over_bare backend=ddp model=convnet steps=6", "-- checks_in_a_step steps=6")
    out = tmp_path / "out"
    status, printed = command(f"{own_lines('overhead', *lines)} repeats=1 out={out}")
    table = pd.read_csv(out / "figures.csv")
    assert table["what"][0] == "ddp, convnet: step time over the bare script's", printed
    assert table["rounds"].tolist() == [1, 1]
    assert status == (4 if table["target"].str.contains("MISSED").any() else 0)

    kept, lost = sorted(out.glob("*/benchmark.json"))
    fields = json.loads(kept.read_text())
    fields["figures"][0]["values"] = [7]
    kept.write_text(json.dumps(fields))
    lost.unlink()
    status, printed = command(f"resume={out}")
    assert (status, lost.exists()) == (4, True)
    assert (
        "DOES NOT HOLD: ddp, convnet: step time over the bare script's: 7.00, target at most 1.05" in printed
    )

    status, printed = command(f"report {out} --out {tmp_path / 'report'}")
    assert status == 0, printed
    assert "<td>at most 1.05: MISSED" in (tmp_path / "report/index.html").read_text()


def test_a_part_whose_run_fails_stores_nothing_and_the_study_draws_no_conclusion(
    command, own_lines, tmp_path
):
    status, printed = command(f"{own_lines('checking', '-- checks_in_a_step steps=1')} out={tmp_path}/out")
    assert (status, read_benchmarks(tmp_path / "out")) == (1, [])
    assert "too short to be measured" in printed
    assert "draws no conclusion" in printed


def test_a_key_that_a_benchmark_cannot_honour_is_refused(command, tmp_path):
    status, printed = command(f"experiment=overhead model=resnet50 out={tmp_path}/out")
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert "Leave model out" in printed


def test_an_ordinary_run_imports_no_study():
    code = "import sys, bench.cli.execute; print(*sorted(m for m in sys.modules if 'bench.studies.' in m))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["bench.studies.outcome", "bench.studies.registry"]


def tiny(name, line, figures, *marks):
    return pytest.param(name, line, figures, marks=marks, id=line.split()[0])


@pytest.mark.parametrize(
    ("name", "line", "figures"),
    [
        tiny("statistics", "gradient_statistics model=convnet", 2),
        tiny("watching", "watched_loop", 2, slow),
        tiny("predicting", "predict", 1),
        tiny("loopback", "loopback model=convnet steps=6 bucket_sizes=2", 3, slow),
        tiny("overhead", "step_over_bare backend=fsdp model=convnet steps=6", 1, slow),
        tiny("overhead", "memory_over_bare model=convnet steps=6", 1, slow),
        tiny("checking", "checks_in_a_command steps=6", 2, slow),
        tiny("exact_reduction", "exact_over_native model=convnet global_batch=16 steps=6", 1, slow),
        tiny("growth", "more_steps backend=ddp steps=4", 2, slow),
        tiny("crossing", "crossing model=convnet speed=3200 mbit=100 loop_steps=8", 25, slow),
        tiny("crossing", "with_clipping model=convnet speed=3200 mbit=100 loop_steps=8", 10, slow),
        tiny("crossing", "with_delay model=convnet speed=3200 mbit=100 loop_steps=8", 11, slow),
        tiny("crossing", "small_gradient hosts=3 loop_steps=8", 10, slow),
        tiny("crossing", "slow_links hosts=2 loop_steps=8", 17, slow),
        tiny("crossing", "peak_memory model=convnet dataset=mnist_sample mbit=100", 6, slow),
        tiny("computing", "computing model=convnet batch_size=32 loop_steps=6", 3, slow),
        tiny("within_nodes", "within_nodes mb=1 ranks=2", 1),
        tiny("wire", "wire mb=1 hosts=2", 2, slow),
        tiny("idle", "idle", 2, slow),
        tiny("startup", "startup", 1, slow),
        tiny("reporting", "report runs=4", 2, slow),
        tiny("network_time", "network most_hosts=4", 1, slow),
        tiny("checking_scripts", "check script=no_set_epoch.py", 3, slow),
        tiny("simulator", "simulated_over_cpu script=spawned_on_cuda.py steps=1", 3, slow),
        tiny("long_check", "longer_check script=no_set_epoch.py steps=1", 4, slow),
        tiny("diagnoses", "healthy_runs steps=6", 6, slow),
        tiny("diagnoses", "slow_rank", 1, slow),
        tiny("alarms", "false_alarms launches=12", 6, slow),
        tiny("network_faults", "emulated_defects", 7, slow),
        tiny("network_compute", "slowed_core", 2, slow),
    ],
)
def test_each_part_gives_its_figures(command, own_lines, tmp_path, name, line, figures):
    status, printed = command(f"{own_lines(name, f'-- {line}')} out={tmp_path}/out")
    assert status in (0, 4), printed
    (part,) = read_benchmarks(tmp_path / "out")
    assert len({figure.what for figure in part.figures}) == figures
    assert all(figure.values for figure in part.figures)
    if name == "statistics":  # they take some time, or the timers have missed them
        assert all(value > 1 for figure in part.figures for value in figure.values)


@slow
def test_the_peaks_of_a_commands_processes_add_up_to_more_than_a_workers(train):
    worker = train("steps=6").record.peak_memory_bytes
    assert sum_of_peaks("steps=200 dataset.test_samples=0") > worker


@slow
def test_make_results_publishes_a_benchmark_as_it_does_a_study(tmp_path):
    arguments = ["results", "--machine=mine", "--only=predicting", "--size=quick", "steps=2"]
    assert maintenance.main(arguments, tmp_path) == 0
    archive = tmp_path / "results/mine/predicting/records.tar.xz"
    study = tables.analyse_archive(archive)
    assert study.command == "python -m bench experiment=predicting size=quick"
    (published,) = read_benchmarks(
        unpacked(ROOT / "results/2-cores-AMD-EPYC/predicting" / archive.name, tmp_path)
    )
    assert study.outcome.tables["figures"]["what"] == [figure.what for figure in published.figures]
    assert len(study.outcome.claims) == 1


@slow
def test_the_checks_of_scripts_are_run_and_resumed_as_a_benchmarks_parts_are(command, own_lines, tmp_path):
    arguments = own_lines("scripts", "steps=3 -- token_mean.py --bug")
    assert command(f"{arguments} dry_run=true") == (
        0,
        "python -m bench check steps=3 -- token_mean.py --bug\n",
    )
    status, printed = command(f"{arguments} out={tmp_path}/out")
    assert (status, "holds: 1 of 1 checks of a mistake name it" in printed) == (0, True), printed
    status, printed = command(f"resume={tmp_path}/out")
    assert (status, "It has finished already." in printed) == (0, True), printed


@slow
def test_the_example_of_parallelize_ends_with_the_loss_that_it_has_under_ddp():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *torchrun.split(), ROOT / "examples/two_lines.py"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ddp, ours = (subprocess.check_output([*command, name], env=variables) for name in ("ddp", "bucketed"))
    assert ours == ddp
    assert float(ours.split()[-1]) < 1  # a model that says 0 has a loss of 16
