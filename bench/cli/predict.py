"""The command `predict`, which gives step times on a cluster that the user does not have yet.

There are two ways to an answer. Measured step times are extrapolated. Anything else, such as a model's name
and a link's rate, is a specification, from which each backend's step is modelled.

This is apart from `bench.predict`, since it reads runs through `bench.report` and builds models with torch.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench import records
from bench.cli import document
from bench.config.factories import user_code_errors
from bench.config.hydra_config import single
from bench.errors import BadInput, Exit, format_error, listed, plural
from bench.predict.advice import advise
from bench.predict.answer import Answer
from bench.predict.extrapolation import MeasuredSteps, extrapolate
from bench.predict.network_tests import MeasuredNetwork, is_nccl_tests, of_nccl_tests, of_network_record
from bench.predict.profiles import Profile, known_profile
from bench.predict.settings import (
    DATA_KEYS,
    EMULATE_IT,
    RDMA_LATENCY,
    PredictConfig,
    Work,
    is_beyond_the_model,
    work_of_run,
)
from bench.records.files import has_column, text_of
from bench.records.predictions import LAYOUT_COLUMNS, JobSize, Measurement, read_lines, read_measurements
from bench.report import predictions
from bench.report.checks import refuse_check
from bench.report.collect import collect_runs
from bench.report.runs import Repeats, by_config, group_by
from bench.report.table import Table, print_table, to_csv
from bench.system.signals import importing

_KINDS = "runs' folders, a CSV of nodes,ranks,batch_size,step_ms, a network.json, or nccl-tests' output"
# The keys of a run that change its speed, besides the layout and the backend's name.
_OF_THE_WORK = (
    *("model", "model.mb", "model.factory", "model.args", "dataset.shape", "paced", "paced_speed"),
    *("device.used", "dtype", "autocast", "tf32", "compile", "script"),
)
_OF_THE_NETWORK = ("link", "link_delay")
_OF_A_BACKEND = ("backend.bucket_mb", "backend.factory", "reduction")
# Measured steps hold all that these would say.
_OF_A_SPECIFICATION = (
    *("link", "fabric", "latency", "node_link", "mb", "input", "speed", "node_speed", "accumulate"),
    *("optimizer", "memory_gb", "cross_barrier", "clip", "calibration", "server_cost", "pays", "target"),
)
_MOST_ROWS_SHOWN = 20


def predict(settings: PredictConfig, given: set[str], paths: list[Path], model_keys: list[str]) -> Exit:
    """Print the prediction. `given` are the typed keys, and `model_keys` name the user's model and data."""
    answer = _answer(settings, given, paths, model_keys)
    if settings.out:
        try:
            with Path(settings.out).expanduser().open("x", newline="", encoding="utf-8") as file:
                file.write(to_csv(Table(map(vars, answer.rows))))
        except OSError as error:
            raise BadInput(f"Cannot write out={settings.out}: {error.strerror}. Choose another.") from error
    document.add(**vars(answer))
    print(*answer.sentences, sep="\n")
    if len(answer.chosen) > 1:
        print_table(predictions.overview(answer.chosen[:_MOST_ROWS_SHOWN]))
    else:
        print()
    if settings.grid:
        print_table(predictions.overview(answer.rows))
    print(*answer.basis, sep="\n")
    if settings.out:
        print(f"All {len(answer.rows):,} predictions are in {settings.out}.")
    elif not settings.grid:
        print(f"For all {len(answer.rows):,} predictions, add grid=true or out=FILE.csv.")
    return Exit.DONE


def _answer(settings: PredictConfig, given: set[str], paths: list[Path], model_keys: list[str]) -> Answer:
    """Return the prediction, and refuse those of the given keys that would have no effect on it."""
    layouts: list[JobSize] = []
    if settings.at:
        if settings.nodes:
            raise BadInput(f"at={settings.at} says on how many nodes. Leave nodes={settings.nodes} out.")
        named = f"at={settings.at}"
        lines = read_lines(text_of(Path(settings.at).expanduser(), named), named, LAYOUT_COLUMNS)
        layouts = list(map(JobSize.of, lines))
    measured = read_measured(settings, paths)
    if not isinstance(measured, MeasuredSteps):
        gpus = measured.ranks // measured.nodes if measured and "gpus" not in given else settings.gpus
        if settings.fabric == "rdma" and "latency" not in given:
            settings = replace(settings, latency=RDMA_LATENCY)
        return advise(settings, read_work(settings, paths, model_keys), measured, layouts, gpus)
    idle = [*(key for key in _OF_A_SPECIFICATION if key in given), *model_keys]
    if idle:
        raise BadInput(f"{idle[0]} would have no effect, since measured steps include it. Leave it out.")
    idle = sorted(given & {"batch_size", "gpus"})
    if layouts and idle:
        raise BadInput(f"at={settings.at} has the batch and the ranks. Leave {idle[0]} out.")
    return extrapolate(settings, measured, layouts, settings.gpus if "gpus" in given else None)


def read_measured(settings: PredictConfig, others: Sequence[Path]) -> MeasuredSteps | MeasuredNetwork | None:
    """Read what `measured` names, telling its kind by its content.

    `others` are the arguments without a key, as a shell makes them of measured=runs/a runs/b.
    """
    if not settings.measured:
        return None
    is_one = Path(settings.measured).expanduser().exists()
    texts = [settings.measured] if is_one else settings.measured.strip("[]").split(",")
    first, *rest = (Path(text.strip()).expanduser() for text in texts)
    first = first / records.NETWORK if (first / records.NETWORK).is_file() else first
    if not first.exists():
        raise BadInput(f"measured={first} does not exist. Give {_KINDS}.")
    if first.is_dir() or first.name == records.RECORD:
        return _of_runs([first, *rest, *others])
    named = f"measured={first}"
    text = text_of(first, named)
    is_json = text.lstrip().startswith("{")
    if is_json or (is_nccl_tests(text) and not has_column(text, "nodes")):
        if rest:
            raise BadInput(f"measured={settings.measured} has a network test and more. Give that test alone.")
        return of_network_record(text, first) if is_json else of_nccl_tests(text, named, settings.gpus)
    if not any(has_column(text, column) for column in ("nodes", "ranks", "step_ms")):
        raise BadInput(f"{named} is nothing that predict knows. Give {_KINDS}.")
    steps = read_measurements(text, named)  # not read again, since it may be a pipe
    for path in dict.fromkeys(path for path in (*rest, *others) if path != first):
        steps += read_measurements(text_of(path, f"measured={path}"), f"measured={path}")
    return MeasuredSteps.of(steps, settings.model)


def read_work(settings: PredictConfig, folders: Sequence[Path], model_keys: Sequence[str]) -> Work:
    """Return the work of one run's folder, or of a model."""
    data_keys = [key for key in model_keys if key.startswith(DATA_KEYS)]
    name = settings.model or ("custom" if len(model_keys) > len(data_keys) else None)
    if data_keys and name != "custom":
        raise BadInput(f"{data_keys[0]} applies only to your own model, with model.factory. Leave it out.")
    if data_keys and settings.input:
        raise BadInput(f"input would have no effect, since {data_keys[0]} gives real samples. Leave it out.")
    if len(folders) != (0 if name else 1):
        raise BadInput("Give either one run's folder, or model=resnet50 speed=350, or measured=steps.csv.")
    if settings.mb and name != "payload":
        raise BadInput(f"mb={settings.mb:g} applies only to model=payload. Leave it out.")
    if settings.input and (name in (None, "payload") or min(settings.input) < 1):
        raise BadInput("input is the shape of a sample for a named or custom model. Write [3,224,224], say.")
    if not name:
        fix = "Give a timed run's folder, or model=resnet50 speed=350, say."
        refuse_check(folders[0], str(folders[0]), fix)
        return work_of_run(settings, folders[0])
    if not (settings.speed or settings.node_speed):
        raise BadInput(f"model={name} needs one rank's samples a second. Add speed=350, say, or node_speed.")
    if name == "payload" and model_keys:
        raise BadInput(f"{model_keys[0]} does not apply to model=payload here. Give its size as mb=100, say.")
    known = None if model_keys or settings.input else known_profile(name, settings.mb)
    shape, batch_size, accumulate = settings.input, settings.batch_size or 32, settings.accumulate or 1
    work = Work(name, known) if known else _of_model(name, model_keys, shape, batch_size, accumulate)
    return replace(work, profile=work.profile.with_batch(batch_size), accumulate=accumulate)


def _of_model(
    name: str, keys: Sequence[str], shape: Sequence[int] | None, batch_size: int, accumulate: int
) -> Work:
    """Build the model, and share its time out by the FLOPs that one sample takes in each layer."""
    has_data = any(key.startswith(DATA_KEYS) for key in keys)
    has_own_data = any(key.startswith("dataset.factory=") for key in keys)
    config = single([f"model={name}", *(["dataset=custom"] if has_own_data else []), *keys], None).config
    if name == "custom" and not config.model.factory:
        raise BadInput("model=custom needs your code. Add model.factory=module:name.")
    with importing():
        from bench.harness.workloads import layers
        from bench.harness.workloads.datasets import load_data

    model, shape = layers.build(config.model, shape)
    cautions = []
    if has_data:
        data = load_data(config.dataset, config.data_dir)
        failed = f"model.factory={config.model.factory} failed on dataset={config.dataset.name}"
        with user_code_errors(failed, "It must run on the CPU. Mend that, or leave the data out"):
            timeline = layers.timeline_on_data(model, data, batch_size, accumulate)
    else:
        try:
            timeline = layers.counted_timeline(model, shape)
        except Exception as error:  # whatever the model does with a sample that it was not made for
            timeline = layers.timeline_by_size(model)
            cautions.append(
                f"The model did not take a made-up sample ({format_error(error)}), so its time was shared "
                "out by the size of its tensors, and only layers with sparse=True were taken to have sparse "
                "gradients. For a better guess give a run's folder, dataset.factory, or the right input."
            )
    profile = Profile(
        timeline, layers.element_bytes(model, timeline), frozen_bytes=layers.frozen_bytes(model)
    )
    return Work(name, profile, cautions=tuple(cautions), assumes_rows=not has_data)


def _of_runs(roots: Sequence[Path]) -> MeasuredSteps:
    """Return the steps of the runs whose speed has no caveat."""
    with collect_runs(roots) as found:
        every = by_config(found.runs)
    unmodelled = [v for v in every if is_beyond_the_model(v.first.record.config["backend"])]
    every = [variant for variant in every if variant not in unmodelled]
    caveats = [variant.caveat for variant in every if variant.caveat]
    usable = [variant for variant in every if not variant.caveat]
    usable = [v for v in usable if v.first.ranks == 1 or v.first["backend"] != "serial"]
    cautions = [f"{name}: {why}" for name, why in found.unreadable.items()]
    if unmodelled:
        names = listed(dict.fromkeys(variant.first.backend for variant in unmodelled))
        cautions.insert(0, f"Left out: {names}, which predict does not model. {EMULATE_IT}")
    if caveats:
        cautions.insert(0, f"Left out: {plural(len(caveats), 'config')} ({listed(dict.fromkeys(caveats))}).")
    if not usable:
        raise BadInput(" ".join(["measured holds no run whose speed can be used.", *cautions]))
    spread = [variant for variant in usable if variant.first.hosts > 1]
    _refuse_unlike(usable, _OF_THE_WORK)
    _refuse_unlike(spread, _OF_THE_NETWORK)
    for alike in group_by(spread, lambda variant: variant.first.backend_as_predicted):
        _refuse_unlike(alike, _OF_A_BACKEND)
    first = (spread or usable)[0].first
    if first.record.origin == "emulated":
        cautions.append("Those runs were emulated, and so these are predictions of emulated runs.")
    link = first.fields.get("link")
    steps = [_measurement(variant) for variant in usable for _ in variant.runs]
    model = first.name_of("model") if first["script"] else first["model"]
    return MeasuredSteps.of(steps, model, link if isinstance(link, str) else None, cautions)


def _refuse_unlike(variants: Sequence[Repeats], keys: Sequence[str]) -> None:
    """Refuse runs that differ in more than their layout, since one curve cannot go through them."""
    runs = [variant.first for variant in variants]
    for key in keys:
        values = (run.inputs[key] if key in run.inputs else run.fields.get(key, run[key]) for run in runs)
        if len(set(map(repr, values))) > 1:
            raise BadInput(f"The measured runs differ in {key}. Give those of one model on one network.")


def _measurement(variant: Repeats) -> Measurement:
    """Return its mean step, since the median one may exchange nothing. Nodes on loopback are one machine."""
    run = variant.first
    nodes = min(run.hosts, run.nodes)
    layout = JobSize(nodes, run.ranks, -(-run.samples_per_step // run.ranks))
    return Measurement(layout, run.samples_per_step / variant.speed, run.backend_as_predicted)
