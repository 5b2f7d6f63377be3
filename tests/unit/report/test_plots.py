"""What the plots must get right, whatever they look like."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import seaborn
from made_up_methods import Trainings
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from reporting import a_check

from bench.config.hydra_config import group_options
from bench.records import Status, Verdict
from bench.report import plots
from bench.report.checks import Check
from bench.report.convergence import convergences
from bench.report.plots import colour_of, saved_figure
from bench.report.plots.accuracy import median_curve
from bench.report.plots.losses import should_agree


@pytest.mark.parametrize(
    ("errors", "bound", "points"),
    [
        ((0, 1e-7, 2), 1e-5, {"of exactly 0": [0, 1e-8], "": [1, 1e-7], "past the bound": [2, 2]}),
        ((0,), 0, {"of exactly 0": [0, 1e-8]}),
        ((1e308,), 1e-5, {"past the bound": [0, 1e30]}),
    ],
)
def test_every_error_lies_within_the_log_axis(monkeypatch, errors, bound, points):
    figure = Figure()
    monkeypatch.setattr(plots.checks, "saved_figure", contextmanager(lambda *_: (yield figure)))
    plots.errors_by_step(Check(Path(), a_check(errors, bound)), Path())
    (axes,) = figure.axes
    drawn = {line.get_label(): line.get_xydata().ravel().tolist() for line in axes.lines[1:]}
    assert drawn == {f"error {name}".strip(): pytest.approx(xy, abs=0) for name, xy in points.items()}
    low, high = axes.get_ylim()
    assert axes.get_yscale() == "log"
    assert all(low < height < high for line in axes.lines for height in line.get_ydata())


def test_a_backend_keeps_a_colour_of_its_own_from_the_colour_blind_palette(tmp_path, monkeypatch):
    monkeypatch.setattr(plots.figure, "_own_backends", {})  # as in a new process
    with saved_figure(tmp_path / "colours.png", 1, 1):
        colours = {to_rgb(colour_of(backend)) for backend in group_options("backend")}
    assert len(colours) == len(group_options("backend"))
    assert colours >= set(seaborn.color_palette("colorblind")[:8])


@pytest.fixture
def made_up(tmp_path):
    return Trainings(tmp_path / "in")


def drawn(monkeypatch, module, draw, *arguments):
    """Return the figure that a function draws, without the time that saving it takes."""
    figure = Figure(layout="constrained")
    monkeypatch.setattr(module, "saved_figure", contextmanager(lambda *_: (yield figure)))
    draw(*arguments, Path())
    return figure


def test_vectors_are_saved_only_on_request_in_truetype_and_with_the_same_bytes_on_any_day(
    tmp_path, monkeypatch
):
    def save(name):
        with saved_figure(tmp_path / f"{name}.png", 1, 1) as figure:
            figure.subplots().plot([0, 1])

    with plots.also_as_vectors():
        for name, seconds in (("a", "0"), ("b", "1000000")):
            monkeypatch.setenv("SOURCE_DATE_EPOCH", seconds)  # matplotlib takes the date from it
            save(name)
    save("plain")
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert [name for name in files if name.startswith("plain")] == ["plain.png"]
    assert (files["a.pdf"], files["a.svg"]) == (files["b.pdf"], files["b.svg"])
    assert b"/FontFile2" in files["a.pdf"]  # the PDF standard's name for an embedded TrueType font
    assert b"/Type3" not in files["a.pdf"]


def test_losses_share_a_panel_only_if_they_should_agree(made_up, monkeypatch):
    together = [
        ["backend=ddp", "backend=bucketed", "nodes=1 accumulate=2", "fault=sum_not_mean", "sampler=none"],
        ["seed=7"],
        ["lr=0.5"],
        ["nodes=4"],
        ["model=branchnet"],
        ["dataset.samples=100"],
        ["backend=ddp_fp16", "backend=ddp_fp16 fault=sum_not_mean"],
        ["backend=topk"],
        ["backend=topk backend.ratio=0.5"],
        ["backend=topk nodes=1 accumulate=2"],
    ]
    for line in (line for lines in together for line in lines):
        made_up.add(line, verdict=Verdict.DIFFERENT if "fault" in line else Verdict.UNCHECKED)
    assert [[run.name for run in runs] for runs in should_agree(made_up.runs)] == together
    figure = drawn(monkeypatch, plots.losses, plots.loss_curves, made_up.runs)
    assert [len(axes.lines) for axes in figure.axes] == list(map(len, together))


def test_a_loss_plot_without_room_keeps_the_different_run_and_says_what_it_left_out(made_up, monkeypatch):
    monkeypatch.setattr(plots.losses, "_MOST_IN_A_SWEEP", 2)
    for seed in (1, 2, 3):
        made_up.add(f"seed={seed}", verdict=Verdict.DIFFERENT if seed == 3 else Verdict.IDENTICAL)
    figure = drawn(monkeypatch, plots.losses, plots.loss_curves, made_up.runs)
    assert [axes.get_title().split()[-1] for axes in figure.axes] == ["seed=1", "seed=3"]
    assert figure.get_suptitle().endswith("Left out for lack of room: 1 run.")


def test_a_curve_is_the_median_over_seeds_and_one_that_diverged_counts_as_nothing_right(made_up):
    made_up.train("backend=topk seed=1", [0.5, 0.9], seconds=1)
    made_up.train("backend=topk seed=2", [0.7, 0.8], seconds=3)
    made_up.train("backend=topk seed=3", [0.6], seconds=2, status=Status.DIVERGED)
    (row,) = convergences(made_up.runs)
    assert median_curve(row, "seconds").to_numpy().tolist() == [[2, 0.5, 0.6, 0.7], [4, 0, 0.8, 0.9]]
    assert median_curve(row, "bytes")["x"].tolist() == [1000, 2000]


def test_a_method_looks_the_same_in_every_panel_and_unlike_any_other_also_in_grey(made_up, monkeypatch):
    rows = convergences(made_up.study(seeds=[1]))
    in_time = drawn(monkeypatch, plots.accuracy, plots.accuracy_against_time, rows)
    in_bytes = drawn(monkeypatch, plots.accuracy, plots.accuracy_against_bytes, rows)
    labels = [(axes.get_title(), axes.get_xlabel()) for axes in in_time.axes]
    assert labels == [("2 Mbit/s", "seconds (emulated)"), ("100 Mbit/s", "seconds (emulated)")]
    assert in_bytes.axes[0].get_xscale() == "log"
    looks = []
    for axes in (*in_time.axes, *in_bytes.axes):
        *methods, target = axes.lines
        assert target.get_ydata() == [97, 97]
        looks.append([(line.get_color(), line.get_marker()) for line in methods])
    assert looks[0] == looks[1] == looks[2]
    assert [len(set(kind)) for kind in zip(*looks[0], strict=True)] == [6, 6]


def test_a_plot_of_accuracy_names_a_different_method_and_one_that_it_cannot_draw(made_up, monkeypatch):
    made_up.train("backend=topk", [0.5, 0.99], verdict=Verdict.DIFFERENT)
    made_up.train("backend=ddp", [0.5, 0.99], sent=None)
    figure = drawn(monkeypatch, plots.accuracy, plots.accuracy_against_bytes, convergences(made_up.runs))
    assert [text.get_text().strip() for text in figure.legends[0].texts] == [
        "topk 1% (different)",
        "target, 97%",
    ]
    assert figure.get_supxlabel() == "Not drawn (no readings with bytes): ddp."
