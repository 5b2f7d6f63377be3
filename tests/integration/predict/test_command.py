"""`predict` as a command, and on real runs."""

import json
import math
import os

import pandas as pd
import pytest
from predicting import predict
from support import exhaustive, lockstep, run_command

from bench.cli.predict import read_work
from bench.predict.settings import PredictConfig
from bench.records.timeline import Timeline


def test_the_answer_comes_first_is_labelled_and_needs_no_torch(tmp_path):
    line = "predict model=vgg16 speed=220 batch_size=64 gpus=8 link=20gbit nodes=12 out=all.csv"
    result = lockstep(*line.split(), cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    table = pd.read_csv(tmp_path / "all.csv")
    assert (result.returncode, "torch" in result.stderr) == (0, False)
    assert (table["nodes"].min(), table["nodes"].max(), table["variant"].nunique()) == (2, 1024, 15)
    assert set(table["origin"]) == {"predicted"}
    assert table.query("nodes > 16")["extrapolated"].all()
    assert ((table["step_ms_low"] < table["step_ms"]) & (table["step_ms"] < table["step_ms_high"])).all()
    answer = result.stdout.partition("\n\n")[0].splitlines()
    assert answer[0].startswith("On 12 nodes of 8 ranks with 20gbit (tcp), backend=ddp")
    assert (len(answer), "(predicted)" in answer[0], "fsdp" in result.stdout) == (3, True, False)
    (tmp_path / "all.csv").unlink()
    assert "fsdp" in predict("model=vgg16 speed=220 link=20gbit grid=true", tmp_path)[0]


@pytest.mark.quick
def test_a_recorded_run_gives_its_own_compute_and_is_validated_only_in_range(train, tmp_path):
    run = train("backend=serial nodes=1 accumulate=2 steps=8")
    timeline = Timeline.from_json(json.loads((run.folder / "timeline.json").read_bytes()))
    assert sum(math.prod(layer.shape) for layer in timeline.layers) == 21_840
    assert min(timeline.layers, key=lambda layer: layer.turn).name.startswith("fc2")
    table = predict(f"{run.folder} link=100mbit fabric=emulated", tmp_path)[1].query("variant == 'ddp'")
    compute = sum(run.record.phases[phase]["p50"] for phase in ("data", "forward", "backward", "optimizer"))
    assert (table["step_ms"] * table["efficiency"]).tolist() == pytest.approx([1000 * compute] * 10)
    assert table["nodes"][~table["extrapolated"]].tolist() == [2, 4, 8]
    assert table["held_mb"].tolist() == pytest.approx([2 * 4 * 21_840 / 1e6] * 10)


@pytest.mark.parametrize("backend", ["ddp", exhaustive("bucketed")])
def test_the_bytes_of_sparse_gradients_are_those_that_a_run_sends(train, backend):
    keys = ["model.factory=lookups:Recommender", "dataset.factory=lookups:clicks"]
    line = f"model=custom dataset=custom backend={backend} nodes=3 batch_size=512 accumulate=2 steps=5"
    run = train(" ".join([line, *keys]))
    of_model = read_work(PredictConfig(speed=1, batch_size=512, accumulate=2), [], keys)
    for work in (read_work(PredictConfig(), [run.folder], []), of_model):
        # Three ranks send the dense gradient four times between them, and each its rows to two others.
        predicted = 4 * work.profile.gradient_bytes + 3 * 2 * sum(work.profile.sparse_bytes(work.accumulate))
        assert predicted == pytest.approx(run.record.basis.bytes_sent, rel=0.02)  # with gloo's headers


def test_it_takes_a_factory_or_a_name_from_torchvision(tmp_path):
    layers = "nn.Linear(10, width), nn.Linear({}, 1)"
    source = f"from torch import nn\ndef build(width):\n return nn.Sequential({layers})"
    (tmp_path / "mine.py").write_text(source.format("width"))
    (tmp_path / "odd.py").write_text(source.format(7))
    for model, parameters in {
        "model=custom model.factory=mine.py:build model.args.width=100": 1100 + 101,
        "model.factory=odd.py:build model.args.width=100": 1100 + 8,
        "model=squeezenet1_1": 1_235_496,
    }.items():
        printed, table = predict(f"{model} speed=100 link=1gbit optimizer=sgd", tmp_path)
        assert table["held_mb"][0] == pytest.approx(2 * 4 * parameters / 1e6)
        assert ("did not take a made-up sample" in printed) == ("odd" in model)


@pytest.mark.exhaustive
def test_it_takes_runs_and_a_network_test(tmp_path):
    hosts = "launcher=emulated link=20mbit"
    line = f"-m {hosts} nodes=1,2,3 model=payload model.mb=0.1 paced=true paced_speed=320 steps=6 out=runs"
    assert run_command(*line.split(), "check=none", cwd=tmp_path)[0] == 0
    printed, table = predict("measured=runs", tmp_path)
    assert (set(table["variant"]), set(table["link"]), "emulated" in printed) == ({"ddp"}, {"20mbit"}, True)

    assert run_command("network", *hosts.split(), "nodes=3", "out=test", cwd=tmp_path)[0] in (0, 4)
    rows = json.loads((tmp_path / "test/network.json").read_text())["collectives"]
    largest = max((row for row in rows if row["collective"] == "all_reduce"), key=lambda row: row["bytes"])
    table = predict(f"measured=test model=payload mb={largest['bytes'] / 1e6} speed=1e9 nodes=3", tmp_path)[1]
    step = table.query("nodes == 3 and variant == 'ddp'")["step_ms"].item()
    assert step == pytest.approx(1000 * largest["seconds"], rel=0.1)
