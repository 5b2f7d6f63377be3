"""The command `predict`, which gives step times on a cluster that the user does not have yet.

There are two ways to an answer. Measured step times are extrapolated. Anything else, such as a model's name
and a link's rate, is a specification, from which each backend's step is modelled.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.cli.help import add_keys
from bench.config.overrides import read_keys
from bench.errors import BadInput, Exit
from bench.predict.answer import Answer
from bench.predict.settings import RDMA_LATENCY, PredictConfig
from bench.records.files import text_of
from bench.records.predictions import JobSize, PredictedRow, read_layouts

_EXAMPLES = """\
  python -m bench predict model=resnet50 node_speed=2900 gpus=8 batch_size=128 link=25gbit,100gbit nodes=16
  python -m bench predict model=custom model.factory=my_models:build speed=90 measured=nccl.txt
  python -m bench predict runs/alone link=100gbit fabric=rdma
  python -m bench predict measured=small.csv at=large.csv out=predicted.csv
"""
# Measured steps hold all that these would say.
_OF_A_SPECIFICATION = (
    *("link", "fabric", "latency", "node_link", "mb", "input", "speed", "node_speed", "accumulate"),
    *("optimizer", "memory_gb", "cross_barrier", "calibration", "server_cost", "pays", "target"),
)
_MOST_ROWS_SHOWN = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [RUN] KEY=VALUE ..."
    parser.description = f"Step time and efficiency on a cluster that you do not have yet.\n\n{_EXAMPLES}"
    add_keys(parser, PredictConfig())


def run(options: Namespace) -> Exit:
    """Predict step times on a larger cluster."""
    from bench.report import predictions
    from bench.report.table import print_table

    # These are keys of a run, which describe the user's own model.
    model_keys = [word for word in options.settings if word.startswith(("model.factory=", "model.args"))]
    values, paths = read_keys(PredictConfig, [w for w in options.settings if w not in model_keys], "predict")
    settings = PredictConfig(**values)
    answer = _answer(settings, paths, model_keys, given=set(values))
    if settings.out:
        _save(answer.rows, Path(settings.out).expanduser())
    print(*answer.sentences, sep="\n")
    if settings.grid:
        for title, table in predictions.grids(answer.rows):
            print(f"\n{title}", end="")
            print_table(table)
    elif 1 < len(answer.chosen) <= _MOST_ROWS_SHOWN:
        print_table(predictions.overview(answer.chosen))
    else:
        print()
    print(*answer.basis, sep="\n")
    if settings.out:
        print(f"All {len(answer.rows):,} predictions are in {settings.out}.")
    elif not settings.grid:
        print(f"For all {len(answer.rows):,} predictions, add grid=true or out=FILE.csv.")
    return Exit.DONE


def _answer(settings: PredictConfig, paths: list[Path], model_keys: list[str], given: set[str]) -> Answer:
    """Return the prediction, and refuse those of the `given` keys that would have no effect on it."""
    from bench.cli.predict_inputs import read_measured, read_work
    from bench.predict.advice import advise
    from bench.predict.extrapolation import MeasuredSteps, extrapolate

    layouts: list[JobSize] = []
    if settings.at:
        if settings.nodes:
            raise BadInput(f"at={settings.at} says on how many nodes. Leave nodes={settings.nodes} out.")
        named = f"at={settings.at}"
        layouts = read_layouts(text_of(Path(settings.at).expanduser(), named), named)
    measured = read_measured(settings, paths)
    if not isinstance(measured, MeasuredSteps):
        gpus = measured.ranks // measured.nodes if measured and "gpus" not in given else settings.gpus
        if settings.fabric == "rdma" and "latency" not in given:
            settings = replace(settings, latency=RDMA_LATENCY)
        return advise(settings, read_work(settings, paths, model_keys), measured, layouts, gpus)
    idle = [*(key for key in _OF_A_SPECIFICATION if key in given), *model_keys]
    if idle:
        raise BadInput(
            f"{idle[0]} would have no effect: measured steps are predicted for the model and the network "
            "that they ran on. Leave it out."
        )
    idle = sorted(given & {"batch_size", "gpus"})
    if layouts and idle:
        raise BadInput(f"at={settings.at} has the batch and the ranks. Leave {idle[0]} out.")
    return extrapolate(settings, measured, layouts, settings.gpus if "gpus" in given else None)


def _save(rows: Sequence[PredictedRow], path: Path) -> None:
    from bench.report.table import Table, to_csv

    try:
        with path.open("x", newline="", encoding="utf-8") as file:
            file.write(to_csv(Table(map(vars, rows))))
    except OSError as error:
        raise BadInput(f"Cannot write out={path}: {error.strerror}. Choose another file.") from error
