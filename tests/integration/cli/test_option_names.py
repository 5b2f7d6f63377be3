"""The user's own code goes by the name of its file or its factory, in a colour of its own."""

import dataclasses

from matplotlib.colors import to_rgb

from bench.records import read_record
from bench.report.columns import sweep_table
from bench.report.page import verdict_table
from bench.report.plots import colour_of, legend_labels, saved_figure
from bench.report.runs import Run


def test_each_method_has_its_own_name_and_colour(real, tmp_path):
    record, runs = read_record(real / "ddp"), []
    for backend in (
        {"name": "topk", "factory": "methods:TopK"},
        {"name": "custom", "factory": "lab/methods.py:LocalSGD"},
        {"name": "custom", "hook": "methods:signs"},
    ):
        config = record.config | {"backend": record.config["backend"] | backend}
        runs.append(Run(real / "ddp", dataclasses.replace(record, config=config)))
    names = ["topk", "methods.py:LocalSGD", "methods:signs"]
    assert sweep_table(runs)["backend"] == [label.strip() for label in legend_labels(runs)] == names
    assert verdict_table(runs)["backend"] == sorted(names)
    with saved_figure(tmp_path / "plot.png", 1, 1):
        colours = [to_rgb(colour_of(name)) for name in (*names, *"abcdefgh", "ddp", "fsdp", "topk")]
    assert (len(set(colours)), colours[-1]) == (len(colours) - 1, colours[0])
