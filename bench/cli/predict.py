"""Step times on a larger cluster; see its --help."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Mapping
from pathlib import Path

from bench.config.help import key_lines
from bench.config.plain import parse_settings
from bench.errors import BadInput, Exit
from bench.predict.advice import advise
from bench.predict.calibration import PACKAGED, Calibration
from bench.predict.predictor import WITH_SERVERS, Prediction, Predictor
from bench.predict.settings import PredictConfig, clusters_for, profile_for
from bench.predict.step_time import LOSSY
from bench.report.checks import refuse_check
from bench.report.formats import print_table, to_csv
from bench.report.table import Table

USAGE = "predict [RUN] KEY=VALUE ..."
Predictions = Mapping[int, Mapping[str, Prediction]]  # by nodes and by variant


class _Extrapolated(float):
    def __format__(self, spec: str) -> str:
        return f"~{float(self):{spec}}"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("arguments", nargs="*", metavar="KEY=VALUE", help="and a run's folder, or model=")
    parser.description = "Step time and efficiency on a cluster that does not exist yet."
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = "\n".join(["keys, with their defaults:", *key_lines(PredictConfig())])


def run(options: Namespace) -> Exit:
    settings, folders = parse_settings(PredictConfig, options.arguments, "predict")
    for folder in folders:
        refuse_check(folder, str(folder), "Give a timed run's folder, or model=resnet50 speed=350, say.")
    clusters = clusters_for(settings)
    profile, accumulate, cautions = profile_for(settings, folders)
    calibration = Calibration.read(Path(settings.calibration or PACKAGED).expanduser())
    predictor = Predictor(profile, calibration, settings.server_cost)
    predictions = {cluster.nodes: predictor.every_backend(cluster, accumulate) for cluster in clusters}
    if settings.out:
        _save(predictions, Path(settings.out).expanduser())
    size, seconds = sum(size for _, size in profile.tensors), profile.compute_seconds(accumulate)
    print(
        f"Predicted for {size / 1e6:,.4g} MB of gradient, {accumulate} x {profile.timeline.samples} samples "
        f"a rank and step, and {1000 * seconds:,.1f} ms a step alone. Nothing here was measured."
    )
    _print("Step, ms", predictions, "step_ms", ",.0f" if profile.compute_seconds() > 0.1 else ",.1f")
    _print("Efficiency", predictions, "efficiency", ".0%")
    print(
        *advise(settings, predictor, clusters, accumulate),
        f"\nEach backend is at its best bucket size. {WITH_SERVERS} has as many server hosts as nodes, each "
        f"costing {settings.server_cost:g} of a node.",
        f"{' and '.join(LOSSY)} are lossy, and are never advised.",
        f"~ is extrapolated, with an unknown error. {calibration}",
        *cautions,
        sep="\n",
    )
    return Exit.DONE


def _print(title: str, predictions: Predictions, column: str, spec: str) -> None:
    def cell(prediction: Prediction) -> float:
        value: float = prediction.cells[column]
        return value if prediction.is_validated else _Extrapolated(value)

    rows = [{"nodes": n} | {name: cell(p) for name, p in row.items()} for n, row in predictions.items()]
    print(f"\n{title}, predicted", end="")
    print_table(Table(rows, dict.fromkeys(predictions[2], spec)))


def _save(predictions: Predictions, path: Path) -> None:
    rows = (
        {"nodes": n, "variant": name, **p.cells} for n, row in predictions.items() for name, p in row.items()
    )
    try:
        with path.open("x", newline="") as file:
            file.write(to_csv(Table(rows)))
    except OSError as error:
        raise BadInput(f"Cannot write out={path}: {error.strerror}. Choose another file.") from error
