"""What the plots must get right, whatever they look like."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import seaborn
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from reporting import a_check

from bench.config.hydra_config import group_options
from bench.report import plots
from bench.report.checks import Check
from bench.report.plots import colour_of, saved_figure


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
    assert colours >= set(seaborn.color_palette("colorblind"))
