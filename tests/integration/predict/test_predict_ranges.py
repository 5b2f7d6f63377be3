"""A prediction's range: what it allows for, and which real runs it holds."""

import math
from dataclasses import replace

import pandas as pd
import pytest
from support import ROOT

from bench.predict.calibration import ON_GPUS, Calibration, Shortfall, Spread
from bench.predict.cluster import Fabric, Strategy
from bench.predict.step_time import step_seconds
from tests.integration.predict.test_predict import FOUR, IDEAL, PROFILE, predict
from tests.integration.predict.test_predict_inputs import output


@pytest.mark.parametrize(
    ("cluster", "slowest_exchange"),
    [
        (replace(FOUR, fabric=Fabric.TCP), 1 + 2),  # the link's second, and two in a flow of half its rate
        (replace(FOUR, fabric=Fabric.RDMA), 4),
        (replace(FOUR, fabric=Fabric.TCP, is_measured=True), 1),
    ],
)
def test_a_range_runs_from_a_perfect_overlap_to_none_on_the_poorest_link(cluster, slowest_exchange):
    known = {"constants": IDEAL, "spread": Spread(0, 0), "shortfall": Shortfall(6e6, 0.25)}
    _, low, high = replace(Calibration.read(ON_GPUS), **known).seconds(PROFILE, cluster, Strategy("ddp", 0.5))
    assert (low, high) == pytest.approx((1.475, 1 + slowest_exchange))


def test_a_range_is_wide_only_while_the_exchange_matters_and_is_unmeasured(tmp_path):
    def width(line):
        printed, table = predict(f"{line} node_speed=2800 gpus=8 batch_size=64 nodes=16", tmp_path)
        row = table.query("advised and nodes == 16").iloc[0]
        found = (row["step_ms_high"] - row["step_ms_low"]) / row["step_ms"]
        assert f"spans {found:.0%} of the step" in printed
        return found, printed

    assert width("model=resnet50 link=25gbit accumulate=64")[0] < 0.1
    unmeasured, printed = width("model=resnet50 link=25gbit")
    # The test finds what the prediction had expected of that link.
    constants = Calibration.read(ON_GPUS).constants
    busbw = 1e-9 / (8 / 25e9 / constants.ring_share + constants.tcp_seconds_per_byte)
    (tmp_path / "nccl.txt").write_text(output(busbw=busbw))
    measured = width("model=resnet50 measured=nccl.txt")[0]
    promised = float(printed.partition("it would span about ")[2].partition("%")[0]) / 100
    assert unmeasured > 3 * measured
    assert promised == pytest.approx(measured, abs=0.03)


def test_the_published_ranges_hold_polluxs_runs_that_scale_badly_too():
    errors = pd.read_csv(ROOT / "results/pollux.csv")
    trusted = errors[~errors["real runs"].str.endswith("up to 2 nodes")]  # of those, predict says not to rely
    assert trusted[["in the range", "in the range, of those"]].min(axis=None) >= 0.8


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
def test_deepspeed_all_reduces_on_every_transport(transport):
    """An all-reduce takes a second and an all-gather half of one. Without compute, nothing hides either."""
    profile, cluster = PROFILE.at(1e12, 1), replace(FOUR, transport=transport)
    seconds = [step_seconds(profile, cluster, Strategy("deepspeed", stage=n), IDEAL) for n in (1, 2, 3)]
    assert all(math.isclose(one, 1.5, rel_tol=1e-6) for one in seconds)
    twice = step_seconds(profile, cluster, Strategy("deepspeed", stage=2, accumulate=2), IDEAL)
    assert twice == pytest.approx(2.5)
