"""The columns that all tables share."""

from dataclasses import replace

from bench.report.collect import collect_runs
from bench.report.columns import cells, sweep_table
from bench.report.runs import by_config


def test_a_figure_is_the_median_over_the_launches_and_none_if_no_launch_has_it(launches, tmp_path):
    launches("in", [64, 640, 128])
    with collect_runs([tmp_path / "in"]) as found:
        row = cells(
            *by_config(found.runs), "launches", "step ms", "sustained", "accuracy", "held MB", "sent MB"
        )
    assert (row["launches"], f"{row['step ms']:g}", row["sustained"].median) == (3, "500 [100, 1000]", 128)
    assert (row["accuracy"], row["held MB"], row["sent MB"]) == (None, None, 0.175872)


def test_a_swept_key_with_a_figures_name_keeps_a_column_of_its_own(launches, tmp_path):
    for label in ("cross_entropy", "smoothed"):
        launches("in", [64], label=label)
    with collect_runs([tmp_path / "in"]) as found:
        table = sweep_table([replace(run, varied=(f"loss={run['label']}",)) for run in found.runs])
        assert table["loss="] == ["cross_entropy", "smoothed"]
        assert [cell.median for cell in table["loss"]] == [run.record.loss for run in found.runs]
