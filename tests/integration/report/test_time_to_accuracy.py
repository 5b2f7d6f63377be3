"""One command trains, times on an emulated link, and joins the two."""

import pytest

import bench
from bench.cli.execute import _prepare
from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.deployment import Launcher


def test_a_paced_run_with_a_target_trains_and_is_timed(study, tmp_path):
    method = "backend=local_sgd backend.period=4 steps=12 dataset.samples=768"
    status, printed = study(
        f"{method} launcher=emulated link=50mbit paced=true paced_speed=1000 target_accuracy=0.01"
    )
    results = bench.load(tmp_path)
    assert (status, results.runs["origin"].tolist()) == (0, ["local", "emulated, paced"]), printed
    assert results.readings["updates"].tolist() == list(range(1, 13))
    (row,) = results.time_to_accuracy.to_dict("records")
    assert (row["method"], row["link"], row["reached"]) == ("local_sgd every 4", "50 Mbit/s", "1 of 1")
    assert "bytes" not in row["caution"]  # a busy machine may spoil the timing, but not what it sends
    assert "local_sgd every 4" in printed


def test_a_target_needs_test_samples():
    with pytest.raises(BadInput, match="needs a test accuracy"):
        _prepare(compose(["target_accuracy=0.9", "dataset.test_samples=0"]), Launcher())
