"""The five public cases and the prediction study, each at a tiny size.

test_results.py covers their analyses on the published records.
"""

import json
from dataclasses import replace

import pandas as pd
import pytest

from bench.records import read_record, write_record

pytestmark = pytest.mark.exhaustive
MNIST = "dataset=mnist_sample dataset.test_samples=50"


def table(folder, name):
    assert (folder / f"{name}.png").stat().st_size > 10_000
    return pd.read_csv(folder / f"{name}.csv")


def assert_concluded(status, outcome, runs, certain):
    """For a study of three claims, of which two rest on speeds or luck: its status must follow from them."""
    assert (len(outcome.runs), len(outcome.holding), outcome.holding[certain]) == (runs, 3, True)
    assert status == (0 if all(outcome.holding) else 4)


def test_the_faulty_byteps_release_sums_and_the_later_one_does_not(study, outcome, tmp_path):
    status, printed = study(f"experiment=byteps_loss_curve {MNIST} dataset.samples=80 epochs=2")
    rows = table(tmp_path, "byteps_loss_curve").set_index("arm")
    assert rows["verdict"].tolist() == ["-", "equivalent", "different", "equivalent", "equivalent"]
    (finding,) = (run.record.finding for run in outcome.runs if run.record.finding)
    assert (finding.cause, "4.000 times" in finding.message) == ("gradient_scale", True)
    assert rows["epoch 1"]["no exchange"] == rows["epoch 1"]["BytePS 0.2.5.post15"]
    # Three steps an epoch are nowhere near the published losses, and the study must say so.
    assert (status, outcome.holding[:3]) == (4, [True, False, True]), printed


def test_duplicate_data_counts_what_each_loader_draws(study, outcome, tmp_path):
    status, printed = study(
        f"experiment=duplicate_data {MNIST} dataset.samples=1024 steps=8 seed=1 record_samples=true"
    )
    rows = table(tmp_path, "duplicate_data")
    assert status == 0, printed
    assert rows["verdict or cause"].tolist() == ["duplicate_samples"] * 4 + ["equivalent"]
    epoch = outcome.tables["duplicate_data"]["distinct in an epoch"]
    assert epoch == pytest.approx([1 / 4, 1 - 0.75**2, 1 - 0.75**4, 1 - 0.75**4, 1], abs=0.03)
    assert rows["overlap of the last two"].tolist()[:2] == ["100.0%"] * 2


def test_multi_node_finds_the_break_even_between_its_measured_rates(study, outcome, own_lines, tmp_path):
    arguments = own_lines(
        "multi_node",
        "label=one nodes=1 nproc_per_node=1",
        "label=two nproc_per_node=[1,1] link=1gbit,20mbit",
        "label=slowed nproc_per_node=[1,1] pace_changes=[{step:2,rank:1,times:3}]",
    )
    line = f"{arguments} model.mb=1 paced_speed=640 steps=5"
    status, printed = study(line)
    assert status == 4, printed
    agree, _, _, slowdown_found, _ = outcome.holding
    assert (len(outcome.runs), agree, slowdown_found) == (4, True, False)  # too short a run to tell
    one, fast, slow, slowed = sorted(path.parent for path in tmp_path.glob("*/run.json"))
    assert read_record(slowed).phases["backward"]["p50"] >= 0.99 * 3 * 0.05 * 2 / 3  # a sleep is never short

    def break_even_from(seconds):
        for folder, (step, samples) in zip((one, fast, slow), seconds, strict=True):
            record = replace(read_record(folder), step_seconds=step, samples_per_second=samples / step)
            write_record(folder, record)
        status, printed = study(f"{line} resume={tmp_path}")
        assert status == 4, printed
        return outcome.claims[2]

    # Two nodes' steps take 0.05 s + 10 Mbit / rate, and so twice one node's at 200 Mbit/s.
    claim = break_even_from([(0.05, 32), (0.06, 64), (0.55, 64)])
    assert (claim.holds, " 200 Mbit/s" in claim.text) == (True, True)
    assert table(tmp_path, "multi_node")["throughput over one node's"][:3].tolist() == [1, 1.67, 0.18]
    assert not break_even_from([(0.5, 32), (0.06, 64), (0.55, 64)]).holds


def test_large_batch_reports_every_epoch_and_counts_divergence_as_guessing(
    study, outcome, own_lines, tmp_path
):
    arguments = own_lines(
        "large_batch",
        "lr_scaling=none,lena accumulate=1,2 seed=1",
        "lr_scaling=linear accumulate=2 seed=1,2 lr=1e9",
    )
    status, _ = study(f"{arguments} {MNIST} dataset.samples=64 batch_size=8 epochs=2")
    assert_concluded(status, outcome, runs=6, certain=0)
    rows = table(tmp_path, "large_batch").set_index(["S", "scaling"])
    assert rows["updates"][[(2, "lena"), (4, "lena")]].tolist() == [8, 4]
    assert rows.loc[(4, "linear"), ["diverged", "test accuracy"]].tolist() == [2, "10.0% [10.0%, 10.0%]"]
    epochs = pd.read_csv(tmp_path / "epochs.csv").query("scaling == 'lena' and S == 2")
    assert epochs[["epochs", "updates"]].values.tolist() == [[1, 4], [2, 8]]


def test_adaptive_batch_times_each_arm_and_races_to_an_accuracy(study, outcome, tmp_path):
    line = f"experiment=adaptive_batch {MNIST} model=convnet batch_size=8 steps=24 dataset.samples=400 seed=1"
    status, _ = study(line)
    assert_concluded(status, outcome, runs=6, certain=1)
    costs, race = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("statistics_cost", "time_to_accuracy"))
    records = [read_record(path.parent) for path in sorted(tmp_path.glob("*/run.json"))]
    speeds = [record.sustained_samples_per_second for record in records[:4]]
    assert costs["step over DDP's"].tolist() == [round(speeds[0] / speed, 2) for speed in speeds]
    target = outcome.tables["time_to_accuracy"]["target"][0]
    reached = [next(r for r in record.readings if r.test_accuracy >= target) for record in records[4:]]
    assert race["seconds to it"].tolist() == [round(reading.seconds, 1) for reading in reached]
    assert (tmp_path / "adaptive_batch.png").exists()


def test_prediction_fits_on_few_hosts_and_judges_on_more(study, outcome, own_lines, tmp_path):
    arguments = own_lines("prediction", "nodes=2,5")
    status, _ = study(f"{arguments} model=payload model.mb=0.1 paced_speed=3200 link=50mbit steps=5")
    fitted, unseen = table(tmp_path, "prediction").to_dict("records")
    assert (fitted["use"], unseen["use"], unseen["hosts"]) == ("fitted", "unseen", 5)
    assert json.loads((tmp_path / "calibration.json").read_text())["most_hosts"] == 5
    assert (status, outcome.holding[1]) == (4, False)  # too few configurations
