"""Fetch a data set into the cache, once, from torchvision's addresses and by its checksums."""

import http.client
import socket
from pathlib import Path

from torchvision import datasets
from torchvision.datasets.utils import download_url

from bench.errors import BadInput
from bench.system.cache import cache_dir, cache_lock
from bench.system.progress import print_stderr

_TIMEOUT_SECONDS = 60


def fetch(name: str) -> Path:
    folder = cache_dir() / "data" / name
    if is_missing(name):
        with cache_lock(folder, print_stderr):
            for file, (urls, md5) in _files(name).items():
                if not (folder / file).exists():
                    _fetch(name, urls, md5, folder / file)
    return folder


def is_missing(name: str) -> bool:
    return not all((cache_dir() / "data" / name / file).exists() for file in _files(name))


def _files(name: str) -> dict[str, tuple[list[str], str]]:
    if name.startswith("cifar"):
        cifar = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
        return {cifar.filename: ([cifar.url], cifar.tgz_md5)}
    idx = {"mnist": datasets.MNIST, "fashion_mnist": datasets.FashionMNIST}.get(name)
    return (
        {file: ([mirror + file for mirror in idx.mirrors], md5) for file, md5 in idx.resources} if idx else {}
    )


def _fetch(name: str, urls: list[str], md5: str, target: Path) -> None:
    partial = target.with_name(f"{target.name}.partial")
    failures = []
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)  # torchvision sets none, and would wait for ever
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
