"""Time to accuracy, on made-up runs. A training has a reading every 10 steps, and sends 1 kB a step."""

import math
from dataclasses import replace

import pandas as pd
import pytest
from made_up_runs import MadeUpSweep

import bench
from bench.cli.predict import read_measured
from bench.errors import BadInput
from bench.predict.settings import PredictConfig, work_of_run
from bench.records import PHASES, Basis, MeasuredLink, Reading, Status, Verdict, write_record
from bench.report import speed, summary
from bench.report.columns import cells
from bench.report.compare import same_model
from bench.report.convergence import convergence_notes, convergence_table, convergences
from bench.report.ranking import against_the_first, standings
from bench.report.runs import Repeats, by_config
from bench.report.statistics import paired_speed_up

NEVER = math.inf
LOCAL_SGD = "backend=local_sgd backend.period=8"
OWN = "backend=custom backend.factory=mine:Method backend.lossy=true"


@pytest.fixture
def sweep(tmp_path):
    return MadeUpSweep(tmp_path / "sweep", script=())


def train(sweep, method, arrivals, sent=1000, **fields):
    """Add a training for each of the steps at which a seed is to reach the target. A step takes 0.1 s."""
    for seed, arrival in enumerate(arrivals):
        readings = [
            Reading(step, step / 100, step / 10, 1.0, 640, 0.5, 0.9 if step >= arrival else 0.5, sent * step)
            for step in range(10, 101, 10)
        ]
        usual = {"readings": readings, "test_accuracy": readings[-1].test_accuracy}
        usual["basis"] = Basis(3, 100, None, 0.5, sent, 1000)
        run = sweep.add(f"{method} seed={seed} target_accuracy=0.9", **usual | fields)
        give_steps(sweep, run, [0.1] * 100)


def pace(sweep, method, seconds, mbit=10, sent=1000, **fields):
    """Add a paced run whose steps take these seconds, of which all beyond 0.01 is the exchange."""
    line = f"{method} launcher=emulated link={mbit}mbit paced=true paced_speed=100 steps={len(seconds)}"
    links = [MeasuredLink("node0", mbit * 1e6, 0, mbit * 1e6, mbit * 1e6, 0)]
    usual = {"origin": "emulated", "links": links, "basis": Basis(3, len(seconds), None, None, sent, 1000)}
    return give_steps(sweep, sweep.add(line, **usual | fields), seconds)


def give_steps(sweep, run, seconds):
    steps = pd.DataFrame(
        {"step": range(len(seconds)), "seconds": seconds, "epoch": 0, "loss": 1.0, "lr": 0.1}
    )
    steps = steps.assign(**dict.fromkeys(PHASES, 0.0), samples=20, timed=(steps["step"] >= 3).astype(int))
    steps = steps.assign(checked=1 - steps["timed"], backward=0.01, exchange=steps["seconds"] - 0.01)
    steps.to_csv(run.folder / "steps.csv", index=False)
    sustained = speed.samples_over_time(run.record, steps, steps[3:])
    record = replace(run.record, steps=len(seconds), sustained_samples_per_second=sustained)
    write_record(run.folder, record)
    sweep.runs[-1] = replace(run, record=record)
    return sweep.runs[-1]


def rows_of(sweep):
    return convergence_table(convergences(sweep.runs)).rows


def bounds(estimate):
    return pytest.approx((estimate.low, estimate.median, estimate.high))


def test_the_warm_up_counts_as_it_went_and_the_rest_at_the_lasting_speed(sweep):
    train(sweep, "backend=ddp_powersgd", [30, 10, 50, 20, 40])
    pace(sweep, "backend=ddp_powersgd", [2, 2, 1] + [0.5] * 17, mbit=100)
    pace(sweep, "backend=ddp_powersgd", [20, 20, 10] + [5] * 17)
    slow, fast = rows_of(sweep)
    assert (slow["link"], fast["link"], fast["reached"]) == ("10 Mbit/s", "100 Mbit/s", "5 of 5")
    assert bounds(fast["seconds"]) == tuple(5 + 0.5 * (steps - 3) for steps in (10, 30, 50))
    assert (bounds(fast["steps"]), bounds(fast["MB"])) == ((10, 30, 50), (0.01, 0.03, 0.05))
    assert fast["seconds"].confidence == 1 - 2 / 2**5
    assert "94% for 5 seeds" in " ".join(convergence_notes(convergences(sweep.runs)))


def test_an_average_is_charged_once_it_has_happened(sweep):
    train(sweep, LOCAL_SGD, [30])
    pace(sweep, LOCAL_SGD, ([0.01] * 7 + [1.01]) * 3)
    assert rows_of(sweep)[0]["seconds"].median == pytest.approx(30 * 0.01 + 30 // 8)


def test_the_users_own_method_is_timed_step_by_step(sweep):
    train(sweep, OWN, [30])
    pace(sweep, OWN, [1] * 20 + [0.1] * 80)
    assert rows_of(sweep)[0]["seconds"].median == pytest.approx(20 + 10 * 0.1)


def test_a_seed_that_misses_is_infinitely_slow_and_half_of_them_leave_no_median(sweep):
    train(sweep, "backend=ddp", [10, 20, 30, NEVER, NEVER])
    train(sweep, "backend=topk", [10, 10, NEVER, NEVER])
    ddp, topk = rows_of(sweep)
    assert (ddp["reached"], bounds(ddp["seconds"])) == ("3 of 5", (1, 3, NEVER))
    assert (topk["reached"], topk["seconds"], topk["speed-up"], topk["rank"]) == ("2 of 4", None, None, None)
    assert convergence_table(convergences(sweep.runs)).text["steps"][0] == "30 [10, never]"


def test_a_seed_that_diverges_has_missed_and_a_repeat_is_no_seed(sweep):
    train(sweep, "backend=ddp", [10, 20, 30])
    train(sweep, "backend=ddp", [10], status=Status.DIVERGED, verdict=Verdict.UNCHECKED)
    (row,) = rows_of(sweep)
    assert (row["reached"], bounds(row["steps"]), row["accuracy"].low) == ("2 of 3", (20, 30, NEVER), 0)


def test_the_quicker_step_loses_if_it_needs_too_many_more(sweep):
    for method, arrivals, step in (("ddp", [10, 20, 30], 1), ("topk", [40, 80, 90], 0.5)):
        train(sweep, f"backend={method}", arrivals)
        pace(sweep, f"backend={method}", [step] * 20)
    train(sweep, "backend=bucketed", [10, 20, 30])
    pace(sweep, "backend=bucketed", [0.99] * 20)
    rows = rows_of(sweep)
    assert [(row["method"], row["rank"]) for row in rows] == [("ddp", 1), ("topk 1%", 3), ("bucketed", 1)]
    assert bounds(rows[1]["speed-up"]) == (10 / 20, 20 / 40, 30 / 45)


def test_two_seeds_that_both_miss_widen_a_speed_up():
    assert bounds(paired_speed_up([2, 4, NEVER], [1, 1, NEVER])) == (0, 2, NEVER)


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        ({"sent": 1200}, "sent 1.20 times"),
        ({"sent": 800}, "sent 0.80 times"),
        ({"emulation_fell_short": True}, "the emulation fell short"),
        ({"disturbance": 0.5}, "other programs"),
        ({"verdict": Verdict.DIFFERENT}, "different"),
    ],
)
def test_a_doubtful_timing_is_not_joined(sweep, flaw, said):
    train(sweep, "backend=topk", [10, 20, 30])
    pace(sweep, "backend=topk", [1] * 20, **flaw)
    (row,) = rows_of(sweep)
    assert (row["seconds"], row["rank"], row["steps"].median) == (None, None, 20)
    assert said in row["caution"]


def test_a_timing_that_was_made_again_replaces_one_that_fell_short(sweep):
    train(sweep, "backend=ddp", [10])
    pace(sweep, "backend=ddp", [2] * 20, emulation_fell_short=True)
    pace(sweep, "backend=ddp time_scale=2", [1] * 20, time_scale=2)
    assert rows_of(sweep)[0]["seconds"].median == 10
    assert "own arithmetic" in convergence_notes(convergences(sweep.runs))[-1]


def test_a_timing_need_not_hold_whole_periods(sweep):
    train(sweep, LOCAL_SGD, [30], sent=8000 * 12 // 100)
    pace(sweep, LOCAL_SGD, ([0.01] * 7 + [1.01]) * 2 + [0.01] * 7, sent=8000 * 2 / 23)
    assert rows_of(sweep)[0]["seconds"]


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        ({"verdict": Verdict.DIFFERENT}, "different"),
        ({"status": Status.FAILED}, "a run failed"),
        ({"environment": {"crowded": True}}, "more ranks than cores"),
    ],
)
def test_a_flawed_training_on_its_own_clock_is_not_ranked(sweep, flaw, said):
    train(sweep, "backend=ddp", [10, 20, 30], **flaw)
    (row,) = rows_of(sweep)
    assert (row["link"], row["rank"], row["speed-up"], row["caution"]) == ("loopback", None, None, said)


def test_a_crowded_training_is_ranked_by_its_timing(sweep):
    train(sweep, "backend=ddp", [10, 20, 30], environment={"crowded": True})
    pace(sweep, "backend=ddp", [1] * 20)
    assert [row["rank"] for row in rows_of(sweep)] == [1]


def test_a_timing_of_other_work_is_named_and_not_joined(sweep):
    train(sweep, "backend=ddp", [10])
    pace(sweep, "backend=ddp batch_size=64", [1] * 20)
    (row,) = convergences(sweep.runs)
    assert (row.link, row.how_timed.endswith("differs in batch_size.")) == ("loopback", True)


def test_methods_and_workloads_are_told_apart(sweep):
    for line in ("lr=0.1", "lr=0.2", f"{LOCAL_SGD} backend.outer_momentum=0.9", "label=mine", "nodes=4"):
        train(sweep, line, [10])
    assert [(row["workload"], row["method"]) for row in rows_of(sweep)] == [
        *(("nodes=2", name) for name in ("ddp lr=0.1", "ddp lr=0.2", "DiLoCo every 8", "mine")),
        ("nodes=4", "ddp"),
    ]


def test_a_rare_average_is_in_every_figure_of_the_step(sweep):
    run = pace(sweep, LOCAL_SGD, ([0.01] * 7 + [0.81]) * 2 + [0.01] * 5)
    row = cells(Repeats([run]))
    assert [
        float(row[name]) for name in ("step ms", "exchange ms", "samples/s", "sustained")
    ] == pytest.approx([110, 100, 20 / 0.11, 20 / 0.11])
    assert "110.00 ms a step" in summary.format_run(run)


def test_a_run_without_an_average_is_not_timed(sweep):
    run = pace(sweep, LOCAL_SGD, [0.01] * 7)
    assert (Repeats([run]).caveat, cells(Repeats([run]))["samples/s"]) == ("not timed", None)
    assert "not timed" in summary.format_run(run)


def test_a_lossy_method_is_not_ranked_by_its_step(sweep):
    for _ in range(3):
        sweep.add("backend=ddp", exchange=100)
        sweep.add("backend=topk", verdict=Verdict.APPROXIMATE)
    variants = by_config(sweep.runs)
    assert "target_accuracy" in against_the_first(variants[1], variants)
    assert "target_accuracy" in str(standings(variants)[1])


def test_two_ratios_of_topk_do_not_train_one_model(sweep):
    for ratio, digit in ((0.01, "a"), (0.1, "b")):
        sweep.add(
            f"backend=topk backend.ratio={ratio}", verdict=Verdict.APPROXIMATE, weights_sha256=digit * 64
        )
    assert not same_model(*by_config(sweep.runs))[0]


def test_a_summary_says_whether_the_target_was_reached(sweep):
    train(sweep, "backend=ddp", [30, NEVER])
    reached, missed = map(summary.format_run, sweep.runs)
    assert "90% reached at 30 steps, 3 s (local), 0.03 MB sent" in reached
    assert "90% not reached: the best was 50.00%" in missed


def test_load_has_the_readings_and_the_joined_table(sweep):
    train(sweep, "backend=ddp", [10, 20, 30])
    pace(sweep, "backend=ddp", [1] * 20)
    results = bench.load(sweep.folder)
    assert results.readings.groupby("seed")["updates"].max().to_dict() == {0: 100, 1: 100, 2: 100}
    assert results.time_to_accuracy.loc[0, ["seconds low", "seconds", "seconds high"]].tolist() == [
        10,
        20,
        30,
    ]
    assert results.runs["gradient_error"].iloc[0] == 0.5


def test_predict_gives_no_figure_for_a_method_that_it_does_not_model(sweep):
    run = pace(sweep, "backend=topk", [1] * 20)
    with pytest.raises(BadInput, match="predict does not model"):
        work_of_run(PredictConfig(), run.folder)
    with pytest.raises(BadInput, match="predict does not model"):
        read_measured(PredictConfig(measured=str(sweep.folder)), [])
