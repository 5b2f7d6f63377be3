"""A run of a script is a run like any other, on made-up records."""

import json
from dataclasses import asdict, replace
from unittest.mock import Mock

import pytest
from made_up_runs import BY_HAND, MadeUpSweep

import bench
from bench.cli.predict import read_measured, read_work
from bench.predict.settings import PredictConfig
from bench.records import TIMELINE, ScriptLoop
from bench.records.timeline import Timeline
from bench.report import plots, summary
from bench.report.columns import sweep_table
from bench.report.compare import compare, same_model
from bench.report.runs import Repeats, by_config
from bench.report.scaling import sweep_efficiencies


@pytest.fixture
def sweep(tmp_path):
    return MadeUpSweep(tmp_path / "in")


def test_the_summary_says_what_the_verdict_rests_on_and_how_far_it_was_slowed(sweep):
    text = summary.format_run(sweep.add("nodes=2", time_scale=8.0))
    assert "consistent: the replicas stayed equal, and the optimizer got the mean (8 steps watched" in text
    assert "time_scale=8," in text
    assert "time_scale=8," in "".join(summary.on_the_sweep(sweep.runs))
    alone = summary.format_run(sweep.add("nodes=1"))
    assert "unchecked: one rank has no exchange" in alone
    assert "time_scale" not in alone


def test_tables_show_the_strategy_of_a_script_that_was_timed_as_it_is(sweep, report):
    sweep.add("nodes=1", loop=ScriptLoop("FSDP"))
    sweep.add("nodes=2", exchange=25, loop=ScriptLoop("FSDP"))
    table = sweep_table(sweep.runs)
    assert table.text["efficiency"].tolist() == ["-", "0.80"]
    reported = [row["backend"] for row in report()["runs"]]
    assert table["backend"] == reported == bench.load(sweep.folder).runs["backend"].tolist() == ["FSDP"] * 2


@pytest.mark.parametrize(
    ("nodes", "other", "words"),
    [(2, "a", "one hash"), (2, "b", "no seed fixes"), (3, "b", "reduction=ordered")],
)
def test_a_sweep_says_whether_its_lossless_backends_ended_in_one_hash(sweep, nodes, other, words):
    sweep.add(f"nodes={nodes}")
    sweep.add(f"nodes={nodes} backend=bucketed", weights_sha256=other * 64)
    sweep.add(f"nodes={nodes} backend=ddp_fp16", weights_sha256="c" * 64, verdict="approximate")
    (line,) = summary.on_the_sweep(sweep.runs)
    assert words in line
    assert summary.exit_status(sweep.runs) == 0


def test_a_report_has_the_answer_and_keeps_the_scripts_words_as_they_are(tmp_path, report):
    sweep = MadeUpSweep(tmp_path / "in", ["train.py", "model=<u>", "--"])
    for _ in range(3):
        sweep.add("nodes=1")
        sweep.add("nodes=2", exchange=100, loop=replace(BY_HAND, wraps_at="<i>.py:3"))
        sweep.add("nodes=2 backend=bucketed", exchange=25, loop=replace(BY_HAND, wraps_at="<i>.py:3"))
    tables = report()
    assert [row["efficiency"] for row in tables["scaling"]] == pytest.approx([0.5, 0.8])
    assert tables["runs"][0]["command"].endswith("repeats=3 -- train.py 'model=<u>' --")
    page = (tmp_path / "report/index.html").read_text()
    assert "1.60 times as fast as ddp" in page
    assert "rests on only" not in page
    assert "the DDP at &lt;i&gt;.py:3" in page
    assert "<u>" not in page
    assert "reached no verdict" not in page


def test_compare_takes_a_scripts_batch_from_its_steps(sweep):
    ddp = Repeats([sweep.add("nodes=2")])

    def against(line, **fields):
        return same_model(ddp, Repeats([sweep.add(line, weights_sha256="b" * 64, **fields)]))

    assert against("nodes=2 backend=bucketed paced=true")[0]
    assert against("nodes=2", samples=40) == (False, "no: they differ in global_batch")
    assert against("nodes=4", samples=20) == (False, "no: they differ in ranks")


def test_predict_takes_a_scripts_passes_its_batch_and_its_type(sweep, tmp_path):
    other = MadeUpSweep(tmp_path / "other")
    run = sweep.add("nodes=2", samples=40, loop=replace(BY_HAND, passes=4))
    (run.folder / TIMELINE).write_text(json.dumps(asdict(Timeline.even(1000, 5))))
    work = read_work(PredictConfig(), [run.folder], [])
    assert (work.name, work.accumulate, work.profile.timeline.samples) == ("train.py", 4, 5)
    assert work.profile.gradient_bytes == 2000  # of 1,000 elements
    for nodes in (2, 4):
        other.add(f"nodes={nodes}", samples=80, origin="measured")
    steps = read_measured(PredictConfig(measured=str(other.folder)), []).by_variant["ddp"]
    assert sorted(step.layout.batch_size for step in steps) == [20, 40]


def test_the_summary_gives_the_samples_that_were_counted(sweep):
    assert "70 a step over all ranks" in summary.format_run(sweep.add("nodes=2", samples=70))


def test_compare_gives_both_speeds_of_single_launches(sweep):
    a, b = sweep.add("nodes=2", exchange=100), sweep.add("nodes=2 backend=bucketed")
    (pair,) = compare(a.folder, b.folder, None)[1]
    in_a, in_b, _ = dict(pair.lines)["samples/s"].split(", ")
    assert (float(in_a.removesuffix(" in A")), float(in_b.removesuffix(" in B"))) == (100, 200)


def test_each_curve_starts_at_one_rank_and_has_the_verdict_of_its_exchange(sweep):
    for line in ("nodes=1", "nodes=2", "nodes=1 backend=bucketed", "nodes=2 backend=bucketed"):
        sweep.add(line)
    points, axes = sweep_efficiencies(by_config(sweep.runs)), Mock()
    places = {"1\N{MULTIPLICATION SIGN}1": 0, "2\N{MULTIPLICATION SIGN}1": 1}
    plots.speeds._draw_efficiencies(axes, points, places)
    drawn = {call.kwargs["label"].strip(): len(call.args[0]) for call in axes.errorbar.call_args_list}
    assert drawn == {"ddp": 2, "bucketed": 2}


@pytest.mark.parametrize(("paced", "in_timeline"), [("true", 0.1), ("false", 0.3)])
def test_predict_counts_the_loader_once(sweep, paced, in_timeline):
    run = sweep.add(f"nodes=2 paced={paced}", data=200, compute=100)
    timeline = Timeline.even(1000, 10).at(10 / in_timeline)
    (run.folder / TIMELINE).write_text(json.dumps(asdict(timeline)))
    work = read_work(PredictConfig(), [run.folder], [])
    assert work.profile.compute_seconds() == pytest.approx(0.3)
    assert "200.0 ms a step in `data`" in work.cautions[-1]
    assert "only if the given speed" in read_work(PredictConfig(speed=50), [run.folder], []).cautions[-1]
