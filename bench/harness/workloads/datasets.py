"""The data sets by name."""

import math
from pathlib import Path

import numpy as np

from bench.config.factories import factory_of
from bench.config.schema import DatasetConfig
from bench.errors import BadInput, not_one_of
from bench.harness.workloads.cifar import read_cifar
from bench.harness.workloads.custom_data import CustomData
from bench.harness.workloads.data import Data, refuse_too_many
from bench.harness.workloads.download import fetch
from bench.harness.workloads.folder import read_folder
from bench.harness.workloads.idx import read_idx_set
from bench.harness.workloads.images import DataError, Images, Split
from bench.harness.workloads.text import MAX_LINES, Text

MAX_SYNTHETIC_BYTES = 2**31

# Classes, then each channel's mean and standard deviation over the training set.
_FACTS = {
    "mnist_sample": (10, (0.1307,), (0.3081,)),
    "mnist": (10, (0.1307,), (0.3081,)),
    "fashion_mnist": (10, (0.2860,), (0.3530,)),
    "cifar10": (10, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar100": (100, (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
}


def load_data(config: DatasetConfig, data_dir: str | None, gpu: str | None = None) -> Data:
    """`gpu` is the one that the user's factory may use."""
    name, ours = config.name, [*_FACTS, "synthetic", "text", "folder"]
    factory = factory_of("dataset", config, built_in=name in ours)
    if not factory and name not in ours:
        raise not_one_of("dataset", name, [*ours, "custom"])
    if data_dir and (factory or name in ("mnist_sample", "synthetic", "text")):
        fix = (
            "Pass it in dataset.args"
            if factory
            else "Name the set that the folder holds, such as dataset=mnist"
        )
        raise BadInput(
            f"data_dir={data_dir} would not be read by dataset={name}. {fix}, or leave data_dir out."
        )
    if name == "synthetic":
        return _synthetic(config)
    for key, value, applies in (
        ("shape", config.shape, name == "folder"),
        ("classes", config.classes, factory),
    ):
        if value is not None and not applies:
            raise BadInput(f"dataset.{key}={value} does not apply to dataset={name}. Leave it out.")
    if factory:
        return CustomData.of(factory, config, gpu)
    if name == "text":
        return _text(config)
    if name == "folder":
        return _folder(config, data_dir)
    train, test = _read(name, data_dir)
    for key, count, split in (
        ("samples", config.samples, train),
        ("test_samples", config.test_samples, test),
    ):
        if count is not None and count > len(split):
            raise BadInput(f"dataset.{key}={count} is more than {name} has. Use {len(split)} or fewer.")
    return Images(train.first(config.samples), test.first(config.test_samples), *_FACTS[name])


def _folder(config: DatasetConfig, data_dir: str | None) -> Images:
    if not data_dir:
        raise BadInput("dataset=folder needs a folder, which holds one for each class. Add data_dir=FOLDER.")
    try:
        return read_folder(Path(data_dir).expanduser(), config)
    except (DataError, OSError) as error:
        raise BadInput(
            f"data_dir={data_dir} does not give dataset=folder: {error}. Mend or move that."
        ) from error


def _read(name: str, data_dir: str | None) -> tuple[Split, Split]:
    if name == "mnist_sample":
        return read_idx_set("mnist", Path(__file__).parent / "mnist_sample")
    root = Path(data_dir).expanduser() if data_dir else fetch(name)
    classes = _FACTS[name][0]
    try:
        if not root.is_dir():
            raise DataError("it is a file, not a folder" if root.exists() else "there is no such folder")
        train, test = (read_cifar if name.startswith("cifar") else read_idx_set)(name, root)
        if not len(train):
            raise DataError("it has no training samples")
        for split in (train, test):
            if len(wrong := split.labels[(split.labels < 0) | (split.labels >= classes)]):
                raise DataError(f"it has the label {wrong[0]}, and {name} has 0 to {classes - 1}")
    except (DataError, OSError) as error:
        if not data_dir:
            raise BadInput(f"The cached dataset={name} is damaged: {error}. Delete {root}.") from error
        raise BadInput(
            f"data_dir={data_dir} does not give dataset={name}: {error}. "
            "Point data_dir at a whole copy, or leave it out to download one."
        ) from error
    return train, test


def _text(config: DatasetConfig) -> Text:
    if (
        config.samples is None
        or config.test_samples is None
        or config.samples + config.test_samples > MAX_LINES
    ):
        raise BadInput(
            f"dataset=text needs dataset.samples and test_samples, of at most {MAX_LINES:,} together."
        )
    return Text.of(config.samples, config.test_samples)


def _synthetic(config: DatasetConfig) -> Images:
    shape, classes, counts = config.shape, config.classes, (config.samples, config.test_samples)
    if shape is None or len(shape) != 3 or min(shape) < 1:
        raise BadInput(f"dataset.shape={shape} is not [channels,height,width]. Use [3,32,32], for example.")
    if classes is None or counts[0] is None or counts[1] is None:
        raise BadInput("dataset=synthetic needs numbers for dataset.samples, test_samples and classes.")
    if (counts[0] + counts[1] + classes) * math.prod(shape) > MAX_SYNTHETIC_BYTES:
        raise BadInput(
            f"dataset.samples={counts[0]} of dataset.shape={shape} is more than {MAX_SYNTHETIC_BYTES >> 30} "
            "GiB. Use fewer samples and more epochs."
        )
    refuse_too_many("samples", counts[0], "dataset=synthetic")
    refuse_too_many("test_samples", counts[1], "dataset=synthetic")
    # Like a real set, it does not depend on the run's seed.
    patterns = np.random.RandomState(0).randint(0, 128, (classes, *shape), np.uint8)

    def split(count: int, stream: int) -> Split:
        random = np.random.RandomState(stream)
        labels = random.randint(0, classes, count, np.int64)
        return Split(patterns[labels] + random.randint(0, 128, (count, *shape), np.uint8), labels)

    channels = shape[0]
    return Images(split(counts[0], 1), split(counts[1], 2), classes, (0.5,) * channels, (0.2,) * channels)
