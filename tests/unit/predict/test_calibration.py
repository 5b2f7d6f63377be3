"""A prediction's range: what it allows for, and which real runs it holds."""

import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from predicting import FOUR, IDEAL, PROFILE
from reporting import run_here
from support import ROOT

from bench.predict.calibration import EMULATED, ON_GPUS, Calibration, Scatter, Shortfall
from bench.predict.cluster import Fabric, Strategy
from bench.studies.real_runs import published


def test_a_spread_is_the_narrowest_that_holds_enough():
    assert Scatter.holding([-5, -0.25, -0.1, 0, 0.1, 0.2, 0.3, 0.4, 0.5]) == Scatter(0.25, 0.5)


@pytest.mark.parametrize(
    ("cluster", "slowest_exchange"),
    [
        (replace(FOUR, fabric=Fabric.TCP), 1 + 2),  # the link's second, and two in a flow of half its rate
        (replace(FOUR, fabric=Fabric.RDMA), 4),
        (replace(FOUR, fabric=Fabric.TCP, is_measured=True), 1),
    ],
)
def test_a_range_runs_from_a_perfect_overlap_to_none_on_the_poorest_link(cluster, slowest_exchange):
    known = {"constants": IDEAL, "spread": Scatter(0, 0), "shortfall": Shortfall(6e6, 0.25)}
    _, low, high = replace(Calibration.read(ON_GPUS), **known).seconds(PROFILE, cluster, Strategy("ddp", 0.5))
    assert (low, high) == pytest.approx((1.475, 1 + slowest_exchange))


def test_published_runs_are_predicted_within_the_targets():
    tables = published.calibrated()[1]
    left_out, further, _ = tables["errors"].rows
    assert left_out["median error"] <= 0.06
    assert further["median error"] < further["perfect scaling's median error"]
    ranges = {row["real runs"]: row for row in tables["ranges"].rows}
    assert min(row["in the range"] for row in ranges.values()) >= 0.8
    assert ranges["all"]["in the range, its source left out"] >= 0.8
    assert ranges["those that scale worse than 80%"]["number"] == 8


def test_the_published_ranges_hold_polluxs_runs_that_scale_badly_too():
    errors = pd.read_csv(ROOT / "results/pollux.csv")
    trusted = errors[~errors["real runs"].str.endswith("up to 2 nodes")]  # of those, predict says not to rely
    assert trusted[["in the range", "in the range, of those"]].min(axis=None) >= 0.8


@pytest.mark.parametrize("value", ["NaN", "Infinity", "-1"])
def test_a_calibration_or_a_timeline_with_an_impossible_figure_is_refused(tmp_path, value):
    shutil.copytree(ROOT / "tests/fixtures/records/9c6d46b/unbroken", tmp_path / "run")
    shutil.copy(EMULATED, tmp_path)
    for name, key in (("run/timeline.json", "backward"), ("calibration.json", "ring_share")):
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(re.sub(f'"{key}": [^,]+', f'"{key}": {value}', text, count=1))
    for line, named in (
        ("run", "timeline.json"),
        ("model=vgg16 speed=1 calibration=calibration.json", "ring_share"),
    ):
        status, printed = run_here("predict", "link=1gbit", *line.split(), cwd=tmp_path)
        assert (status, named in printed) == (2, True), printed
