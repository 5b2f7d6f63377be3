"""The data sets by name, and downloading the public ones from torchvision's addresses.

No set depends on the run's seed, not even those that are made up.
"""

import http.client
import math
import socket
from pathlib import Path

import numpy as np
import torchvision
from torchvision.datasets.utils import download_url

from bench.config.factories import factory_of
from bench.config.schema import DatasetConfig
from bench.errors import BadInput, not_one_of
from bench.harness.workloads.data import CustomData, Data, DataError, Images, Split, Text, validate_counts
from bench.harness.workloads.folder import read_folder
from bench.harness.workloads.formats import read_cifar, read_idx_set
from bench.system.cache import DOWNLOAD_TIMEOUT_SECONDS, cache_lock, in_cache
from bench.system.console import print_stderr

_MAX_SYNTHETIC_BYTES = 2**31
_MAX_LINES = 10**7
# Each public set's classes, and each channel's mean and standard deviation over its training set.
_PUBLIC = {
    "mnist_sample": (10, (0.1307,), (0.3081,)),
    "mnist": (10, (0.1307,), (0.3081,)),
    "fashion_mnist": (10, (0.2860,), (0.3530,)),
    "cifar10": (10, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar100": (100, (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
}
_BUILT_IN = (*_PUBLIC, "synthetic", "text", "folder")


def load_data(config: DatasetConfig, data_dir: str | None, gpu: str | None = None) -> Data:
    """Read or make the data set that the config names. The user's factory may use `gpu`."""
    name = config.name
    factory = factory_of("dataset", config, built_in=name in _BUILT_IN)
    if not factory and name not in _BUILT_IN:
        raise not_one_of("dataset", name, [*_BUILT_IN, "custom"])
    if data_dir and (factory or name in ("mnist_sample", "synthetic", "text")):
        fix = "Name the set that the folder holds, such as dataset=mnist"
        raise BadInput(
            f"data_dir={data_dir} would not be read by dataset={name}. "
            f"{'Pass it in dataset.args' if factory else fix}, or leave data_dir out."
        )
    if name == "synthetic":
        return _synthetic(config)
    if config.shape is not None and name != "folder":
        raise BadInput(f"dataset.shape={config.shape} does not apply to dataset={name}. Leave it out.")
    if factory:
        return CustomData.of(factory, config, gpu)
    if config.classes is not None:
        raise BadInput(f"dataset.classes={config.classes} does not apply to dataset={name}. Leave it out.")
    if name == "text":
        return _text(config)
    if name == "folder":
        return read_folder(config, data_dir)
    train, test = _read_public(name, data_dir)
    validate_counts(config, len(train), len(test), name)
    return Images(train.first(config.samples), test.first(config.test_samples), *_PUBLIC[name])


def _text(config: DatasetConfig) -> Text:
    train, test = config.samples, config.test_samples
    if train is None or test is None or train + test > _MAX_LINES:
        raise BadInput(
            f"dataset=text needs dataset.samples and test_samples, of at most {_MAX_LINES:,} together."
        )
    return Text(train, test)


def _synthetic(config: DatasetConfig) -> Images:
    """Make noisy copies of one random image for each class."""
    shape = config.shape
    classes = config.classes
    train, test = config.samples, config.test_samples
    if shape is None or len(shape) != 3 or min(shape) < 1:
        raise BadInput(f"dataset.shape={shape} is not [channels,height,width]. Use [3,32,32], for example.")
    if classes is None or train is None or test is None:
        raise BadInput("dataset=synthetic needs numbers for dataset.samples, test_samples and classes.")
    if (train + test + classes) * math.prod(shape) > _MAX_SYNTHETIC_BYTES:
        raise BadInput(
            f"dataset.samples={train} of dataset.shape={shape} is more than {_MAX_SYNTHETIC_BYTES >> 30} "
            "GiB. Use fewer samples and more epochs."
        )
    validate_counts(config, train, test, "dataset=synthetic")
    patterns = np.random.RandomState(0).randint(0, 128, (classes, *shape), np.uint8)

    def split(count: int, stream: int) -> Split:
        random = np.random.RandomState(stream)
        labels = random.randint(0, classes, count, np.int64)
        return Split(patterns[labels] + random.randint(0, 128, (count, *shape), np.uint8), labels)

    return Images(split(train, 1), split(test, 2), classes, mean=(0.5,) * shape[0], std=(0.2,) * shape[0])


def _read_public(name: str, data_dir: str | None) -> tuple[Split, Split]:
    if name == "mnist_sample":
        return read_idx_set("mnist", Path(__file__).parent / "mnist_sample")
    root = Path(data_dir).expanduser() if data_dir else _downloaded(name)
    classes = _PUBLIC[name][0]
    try:
        if not root.is_dir():
            raise DataError("it is a file, not a folder" if root.exists() else "there is no such folder")
        train, test = (read_cifar if name.startswith("cifar") else read_idx_set)(name, root)
        if not len(train):
            raise DataError("it has no training samples")
        labels = np.concatenate([train.labels, test.labels])
        wrong = labels[(labels < 0) | (labels >= classes)]
        if len(wrong):
            raise DataError(f"it has the label {wrong[0]}, and {name} has 0 to {classes - 1}")
    except (DataError, OSError) as error:
        if not data_dir:
            raise BadInput(f"The cached dataset={name} is damaged: {error}. Delete {root}.") from error
        raise BadInput(
            f"data_dir={data_dir} does not give dataset={name}: {error}. "
            "Point data_dir at a whole copy, or leave it out to download one."
        ) from error
    return train, test


def is_missing(name: str) -> bool:
    """Return whether the data set of this name would have to be downloaded."""
    return not all(in_cache("data", name, file).exists() for file in _remote_files(name))


def _remote_files(name: str) -> dict[str, tuple[list[str], str]]:
    """Return the URLs and the MD5 of each of a set's files, as torchvision knows them."""
    theirs = torchvision.datasets
    if name in ("cifar10", "cifar100"):
        cifar = theirs.CIFAR10 if name == "cifar10" else theirs.CIFAR100
        return {cifar.filename: ([cifar.url], cifar.tgz_md5)}
    if name in ("mnist", "fashion_mnist"):
        mnist = theirs.MNIST if name == "mnist" else theirs.FashionMNIST
        return {file: ([mirror + file for mirror in mnist.mirrors], md5) for file, md5 in mnist.resources}
    return {}


def _downloaded(name: str) -> Path:
    """Return the set's folder in the cache, after fetching the files that it lacks."""
    folder = in_cache("data", name)
    if is_missing(name):
        with cache_lock(folder):
            for file, (urls, md5) in _remote_files(name).items():
                if not (folder / file).exists():
                    _download(name, urls, md5, folder / file)
    return folder


def _download(name: str, urls: list[str], md5: str, target: Path) -> None:
    partial = target.with_name(f"{target.name}.partial")
    failures = []
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # torchvision sets none, and would wait for ever.
    try:
        for url in urls:
            print_stderr(f"Downloading {url}")
            try:
                download_url(url, target.parent, partial.name, md5)
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                failures.append(f"{url} ({error})")
            else:
                partial.rename(target)
                return
    finally:
        socket.setdefaulttimeout(previous)
        partial.unlink(missing_ok=True)
    raise BadInput(
        f"dataset={name} could not be downloaded: {'; '.join(failures)}. "
        "Give data_dir=FOLDER with a copy that you have, or use dataset=mnist_sample."
    )
