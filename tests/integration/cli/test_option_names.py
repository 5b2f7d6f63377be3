"""The user's own code goes by the name of its file or its factory, in a colour of its own."""

import dataclasses

import pytest
from matplotlib.colors import to_rgb

from bench.config.hydra_config import compose
from bench.records import read_record
from bench.report import conclusions, sweeps
from bench.report.plots import colour_of, legend_labels, saved_figure
from bench.report.runs import Run


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.yaml").write_text(text)


@pytest.mark.parametrize("group", ["backend", "model", "dataset", "loss", "optimizer", "scheduler"])
def test_a_file_that_extends_custom_is_called_by_its_own_name(tmp_path, group):
    files = {
        f"{group}/mine": "defaults: [custom]\nfactory: a:b\n",
        f"{group}/larger": "defaults: [mine]\nargs: {size: 2}\n",
        f"{group}/named": "defaults: [custom]\nfactory: a:b\nname: chosen\n",
        "experiment/theirs": f"defaults:\n  - override /{group}: mine\n",
    }
    write(tmp_path, files)
    lines = [f"{group}=mine", f"{group}=larger", f"{group}=named", "experiment=theirs"]
    names = [getattr(compose([line], tmp_path), group).name for line in lines]
    assert names == ["mine", "larger", "chosen", "mine"]
    assert getattr(compose([f"{group}=custom", f"{group}.factory=a:b"]), group).name == "custom"


def test_a_file_that_extends_a_built_in_backend_is_still_that_backend(tmp_path):
    write(tmp_path, {"backend/small": "defaults: [ddp]\nbucket_mb: 1\n"})
    assert compose(["backend=small"], tmp_path).backend.name == "ddp"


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
    assert sweeps.sweep_table(runs)["backend"] == [label.strip() for label in legend_labels(runs)] == names
    assert conclusions.verdicts(runs)["backend"] == sorted(names)
    with saved_figure(tmp_path / "plot.png", 1, 1):
        colours = [to_rgb(colour_of(name)) for name in (*names, *"abcdefgh", "ddp", "fsdp", "topk")]
    assert (len(set(colours)), colours[-1]) == (len(colours) - 1, colours[0])
