"""`predict` from measured steps, and its predictions in a report."""

import itertools
import random

import pandas as pd
import pytest
from predicting import STEPS, csv_of, predict
from reporting import run_here

from bench.predict.extrapolation import FittedSteps
from bench.records.predictions import JobSize, Measurement


def ring_seconds(layout):
    """2 ms a sample, and then a ring that is not overlapped."""
    return 0.002 * layout.batch_size + 0.2 * (layout.nodes - 1) / layout.nodes


def test_a_fit_finds_a_ring_in_noisy_steps_and_its_ranges_hold_most_others():
    pick = random.Random(0)

    def runs(sizes):
        layouts = [
            JobSize(n, n * each, batch) for n, each, batch in itertools.product(sizes, (1, 4), (16, 64, 256))
        ]
        return [Measurement(at, ring_seconds(at) * pick.gauss(1, 0.03)) for at in layouts * 3]

    large = runs((8, 16))
    fitted = FittedSteps.of(runs((1, 2, 3, 4))).at([step.layout for step in large])
    assert [one.seconds for one in fitted] == pytest.approx([ring_seconds(s.layout) for s in large], rel=0.1)
    assert sum(
        one.low < step.seconds < one.high for one, step in zip(fitted, large, strict=True)
    ) >= 0.8 * len(large)


def test_the_rows_of_at_come_back_in_their_order_and_a_report_draws_them(tmp_path):
    (tmp_path / "small.csv").write_text(csv_of(STEPS))
    (tmp_path / "large.csv").write_text("nodes,ranks,batch_size\n16,16,32\n6,6,32\n64,64,32\n8,8,64\n")
    line = "predict measured=small.csv at=large.csv out=predicted.csv"
    status, printed = run_here(*line.split(), cwd=tmp_path)
    table = pd.read_csv(tmp_path / "predicted.csv")
    assert (status, "too few" in printed, table["nodes"].tolist()) == (0, False, [16, 6, 64, 8])
    assert table["extrapolated"].tolist() == [False, False, True, True]
    assert table["step_ms_low"][0] < 100 + 100 * 15 / 16 < table["step_ms_high"][0]
    assert run_here("report", ".", cwd=tmp_path)[0] == 0
    reported = pd.read_csv(tmp_path / "report/predictions.csv")
    assert reported["step ms high"].tolist() == pytest.approx(table["step_ms_high"].tolist())
    assert (tmp_path / "report/predictions.png").exists()


def test_it_says_when_the_measurements_are_too_few(tmp_path):
    widths = []
    for count in (2, 4):
        (tmp_path / "small.csv").write_text(csv_of(STEPS[:count]))
        printed, table = predict("measured=small.csv nodes=8", tmp_path)
        row = table.set_index("nodes").loc[8]
        assert ("too few to extrapolate" in printed.partition("\n\n")[0], row["extrapolated"]) == (
            count == 2,
        ) * 2
        widths.append(row["step_ms_high"] / row["step_ms_low"])
    assert widths[0] > widths[1]
    (tmp_path / "small.csv").write_text(csv_of(STEPS[:1]))
    status, printed = run_here("predict", "measured=small.csv", cwd=tmp_path)
    assert (status, "too few" in printed) == (2, True)


@pytest.mark.parametrize(
    ("rows", "doubt"),
    [
        ([(1, 1, 32, 180), (2, 2, 32, 185), (4, 4, 32, 420)], "on 4 nodes are"),
        ([*STEPS, *STEPS, (2, 2, 32, 5400)], "5,400 ms on 2 nodes"),
    ],
)
def test_it_says_when_the_formula_does_not_fit(tmp_path, rows, doubt):
    (tmp_path / "small.csv").write_text(csv_of(rows))
    printed, table = predict("measured=small.csv", tmp_path)
    assert doubt in printed.partition("\n\n")[0]
    assert table["extrapolated"].all()
    lows = table.set_index("nodes")["step_ms_low"]
    assert lows.loc[4:].min() == pytest.approx(lows[4])


def test_each_backend_of_a_csv_is_fitted_apart(tmp_path):
    rows = [(*step[:3], times * step[3], name) for name, times in (("a", 1), ("b", 3)) for step in STEPS]
    (tmp_path / "small.csv").write_text(csv_of(rows).replace("step_ms", "step_ms,backend"))
    printed, table = predict("measured=small.csv", tmp_path)
    assert ("It is faster than b." in printed, "not ranked" in printed) == (True, False)
    steps = table.pivot(index="nodes", columns="variant", values="step_ms")
    assert (steps["b"] / steps["a"]).tolist() == pytest.approx([3] * 10, rel=0.01)


def with_column(name, cells, steps=STEPS):
    rows = [(*step, cell) for step, cell in zip(steps, cells, strict=True)]
    return csv_of(rows).replace("step_ms", f"step_ms,{name}")


@pytest.mark.parametrize(
    "backends", [("serial", "ddp", "ddp", "ddp"), ("", "ddp", "ddp", "ddp"), ("DDP", "ddp", "Ddp ", "ddp")]
)
def test_a_lone_ranks_row_and_a_backends_spelling_change_nothing(tmp_path, backends):
    tables = []
    for names in (["ddp"] * 4, backends):
        (tmp_path / "steps.csv").write_text(with_column("backend", names))
        tables.append(predict("measured=steps.csv", tmp_path)[1])
    assert tables[0].equals(tables[1])


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        (with_column("backend", [*["ddp"] * 4, "fsdp"], [*STEPS, (1, 8, 32, 120)]), 0, "Left out: fsdp"),
        (with_column("backend", ["ddp", "ddp", "ddp", "dpp"]), 0, "Do not rely on dpp"),
        (with_column("backend", ["ddp", "ddp", "", "ddp"]), 2, "line 4 has backend=''"),
        (with_column("link", ["", "10gbit", "10gbit", "100gbit"]), 2, "2 names under link"),
    ],
    ids=range(4),
)
def test_steps_that_do_not_belong_together_are_named(tmp_path, text, status, message):
    (tmp_path / "steps.csv").write_text(text)
    ended, printed = run_here("predict", "measured=steps.csv", cwd=tmp_path)
    assert (ended, message in printed) == (status, True), printed
