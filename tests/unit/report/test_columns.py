"""The columns that all tables share."""

from bench.report.collect import collect_runs
from bench.report.columns import cells
from bench.report.runs import by_config


def test_a_figure_is_the_median_over_the_launches_and_none_if_no_launch_has_it(launches, tmp_path):
    launches("in", [64, 640, 128])
    with collect_runs([tmp_path / "in"]) as found:
        row = cells(
            *by_config(found.runs), "launches", "step ms", "sustained", "accuracy", "held MB", "sent MB"
        )
    assert (row["launches"], f"{row['step ms']:g}", row["sustained"].median) == (3, "500 [100, 1000]", 128)
    assert (row["accuracy"], row["held MB"], row["sent MB"]) == (None, None, 0.175872)
