"""The step-time model against cases that can be worked out by hand, and the command."""

import json
import math
import os

import pandas as pd
import pytest
from support import lockstep, run_command

from bench.predict.calibration import Calibration
from bench.predict.predictor import Predictor
from bench.predict.profiles import KNOWN_MODELS, known_profile
from bench.predict.step_time import Cluster, Constants, Profile, Strategy, step_seconds
from bench.records.timeline import Timeline
from benchmarks.layers import INPUTS, layers_of

IDEAL = Constants(1, 1, 1, 0, 0, 1, 2, 0)
# Eight layers of 1 MB; 0.3 s forward, 0.6 s backward and 0.1 s for the update.
PROFILE = Profile(Timeline.even(2_000_000, 9).at(10), update_seconds=0.1)


@pytest.mark.parametrize(
    ("strategy", "rate", "latency", "seconds"),
    [
        (Strategy("allreduce"), 12e6, 0, 1 + 1),
        (Strategy("allreduce", accumulate=3), 12e6, 0.01, 2.8 + 1 + 8 * 6 * 0.01),
        (Strategy("ddp"), 1e15, 0, 1),
        (Strategy("ddp", 100), 12e6, 0, 1 + 1),
        # The first layer's share of the backward pass, and then the wire's whole second.
        (Strategy("ddp", 0.5), 12e6, 0, 0.4 + 0.075 + 1),
        (Strategy("bucketed", 1), 12e6, 0, 0.4 + 0.075 + 1),
        # Here the wire waits for the pass, and only the last layer's time shows.
        (Strategy("bucketed", 1), 120e6, 0, 1 + 0.0125),
        (Strategy("ddp_fp16", 100), 12e6, 0, 1 + 0.5),
        (Strategy("byteps", 100), 12e6, 0.01, 1 + 1 + 0.02),
        (Strategy("byteps", 100, server_hosts=4), 12e6, 0, 1 + 1 / 1.5),
        (Strategy("byteps", 100, server_hosts=2, colocate=False), 8e6, 0, 1 + 2),
    ],
)
def test_four_nodes_take_what_the_formulas_say(strategy, rate, latency, seconds):
    assert step_seconds(PROFILE, Cluster(4, 1, rate, latency), strategy, IDEAL) == pytest.approx(seconds)


def test_the_known_models_are_torchvisions():
    assert json.loads(KNOWN_MODELS.read_bytes()) == {name: layers_of(name) for name in INPUTS}
    for name, parameters in {"resnet50": 25_557_032, "vgg16": 138_357_544}.items():
        profile = known_profile(name, None, 64, 320)
        assert (sum(size for _, size in profile.tensors), profile.compute_seconds()) == (
            4 * parameters,
            pytest.approx(0.2),
        )


def test_the_command_labels_every_figure_and_needs_no_torch(tmp_path):
    line = "predict model=vgg16 speed=220 batch_size=64 gpus=8 link=20gbit nodes=12 out=all.csv"
    result = lockstep(*line.split(), cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    table = pd.read_csv(tmp_path / "all.csv")
    assert (result.returncode, "torch" in result.stderr) == (0, False)
    assert (table["nodes"].min(), table["nodes"].max(), table["variant"].nunique()) == (2, 1024, 9)
    assert (set(table["origin"]), table["extrapolated"].all()) == ({"predicted"}, True)
    assert "Best on 12 nodes" in result.stdout
    assert "(predicted, extrapolated)" in result.stdout


@pytest.mark.parametrize(("server_cost", "server_hosts"), [(1, 0), (0.1, 16)])
def test_extra_hosts_are_advised_only_when_they_are_cheap(tmp_path, server_cost, server_hosts):
    predictor = Predictor(known_profile("vgg16", None, 32, 220), Calibration.read(), server_cost)
    assert predictor.best(Cluster(16, 1, 1e9 / 8, 50e-6), accumulate=1).strategy.server_hosts == server_hosts
    line = f"predict model=vgg16 speed=220 link=1gbit nodes=16 server_cost={server_cost}"
    advice = run_command(*line.split(), cwd=tmp_path)[1].partition("Best on")[2].splitlines()[0]
    assert ("servers=32 accumulate=1" in advice) == bool(server_hosts)
    assert f"{server_hosts or 'no'} extra" in advice


def test_a_recorded_run_gives_its_own_compute_and_is_validated_only_in_range(train, tmp_path):
    run = train("backend=serial nodes=1 accumulate=2 steps=8")
    timeline = Timeline.from_json(json.loads((run.folder / "timeline.json").read_bytes()))
    assert sum(math.prod(layer.shape) for layer in timeline.layers) == 21_840
    assert min(timeline.layers, key=lambda layer: layer.turn).name.startswith("fc2")
    assert run_command("predict", str(run.folder), "link=100mbit", "out=all.csv", cwd=tmp_path)[0] == 0
    table = pd.read_csv(tmp_path / "all.csv").query("variant == 'ddp'")
    compute = sum(run.record.phases[phase]["p50"] for phase in ("data", "forward", "backward", "optimizer"))
    assert (table["step_ms"] * table["efficiency"]).tolist() == pytest.approx([1000 * compute] * 10)
    assert table["nodes"][~table["extrapolated"]].tolist() == [2, 4, 8]


@pytest.mark.parametrize(("batch_size", "accumulate"), [(32, 1), (1024, 1), (2, 1), (64, 4)])
def test_speed_holds_for_the_batch_asked_about(real, tmp_path, batch_size, accumulate):
    line = f"speed=200 batch_size={batch_size} accumulate={accumulate} link=100gbit out=all.csv"
    assert run_command("predict", str(real / "serial"), *line.split(), cwd=tmp_path)[0] == 0
    table = pd.read_csv(tmp_path / "all.csv").query("server_hosts == 0")
    ideal = table["samples_per_second"] / table["efficiency"]
    assert ideal.tolist() == pytest.approx((200 * table["nodes"]).tolist())


@pytest.mark.parametrize("asked", [["nodes=4"], []])
def test_the_nodes_that_pay_are_those_of_the_advised_backend(tmp_path, asked):
    line = "predict model=resnet50 speed=350 link=25gbit out=all.csv"
    printed = run_command(*line.split(), *asked, cwd=tmp_path)[1]
    most = pd.read_csv(tmp_path / "all.csv").query("efficiency >= 0.5").groupby("variant")["nodes"].max()
    assert most["ddp"] < most["byteps"] == 1024
    if asked:
        assert "Best on 4 nodes: backend=ddp " in printed
        assert f"With backend=ddp, more nodes stop paying after {most['ddp']}," in printed
        assert "For 1,024 nodes to pay, change to backend=byteps." in printed
    else:
        assert "Best on 1024 nodes: backend=byteps " in printed
        assert "With backend=byteps, more nodes still pay at 1,024" in printed


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("model=vgg16 speed=1", "link=10gbit"),
        ("link=1gbit", "one run's folder"),
        ("link=1gbit model=vgg16", "speed=350"),
        ("link=1gbit model=bert speed=1", "run's folder"),
        ("link=fast model=vgg16 speed=1", "mbit"),
        ("link=1gbit model=vgg16 speed=nan", "finite"),
        ("link=1gbit model=vgg16 speed=1 nodes=5000", "1024 or less"),
        ("link=1gbit model=vgg16 sped=1", "speed"),
        ("link=1gbit nowhere", "one run"),
    ],
)
def test_bad_input_names_the_fix(tmp_path, line, fix):
    status, printed = run_command("predict", *line.split(), cwd=tmp_path)
    assert (status, fix in printed) == (2, True)
