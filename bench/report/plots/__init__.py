"""The plots of runs and checks. Each is drawn inside `saved_figure`, with each backend in its `colour_of`.

figure    what all plots share: saving in each format, colours, and names that fit
losses    the training loss of runs that should agree
accuracy  the test accuracy of several methods, against time and against bytes
speeds    scaling efficiency, bandwidth and the split of a step
checks    a check's error at each step
"""

# ruff: noqa: F401
# mypy: implicit-reexport

from bench.report.plots.accuracy import accuracy_against_bytes, accuracy_against_time
from bench.report.plots.checks import errors_by_step
from bench.report.plots.figure import (
    DASHES,
    LEGEND_BELOW,
    MOST_PANELS,
    also_as_vectors,
    colour_of,
    legend_labels,
    plain_ticks,
    saved_figure,
    saved_panels,
    shorten,
    with_palette,
)
from bench.report.plots.losses import curves_over_bands, loss_curves
from bench.report.plots.speeds import bandwidth_curves, efficiency_curves, step_splits
