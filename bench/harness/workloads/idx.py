"""MNIST and Fashion-MNIST in the idx format, packed or not."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.harness.workloads.images import DataError, Split

_FOLDERS = {
    "mnist": ("MNIST", "mnist"),
    "fashion_mnist": ("FashionMNIST", "fashion_mnist", "fashion-mnist"),
}
# The two sets have the same file names, so only their content tells them apart.
_FIRST_LABELS = {
    "mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
}


def read_idx_set(name: str, root: Path) -> tuple[Split, Split]:
    candidates = [root / folder / raw for folder in _FOLDERS[name] for raw in ("raw", "")] + [
        root,
        root / "raw",
    ]
    stems = ("train-images", "train-labels", "t10k-images", "t10k-labels")
    folder = next((c for c in candidates if any(_find(c, stem) for stem in stems)), None)
    if folder is None:
        raise DataError(f"neither it nor its {_FOLDERS[name][0]}/raw holds train-images-idx3-ubyte[.gz]")
    train, test = _read_split(folder, "train"), _read_split(folder, "t10k")
    for other, labels in _FIRST_LABELS.items():
        if other != name and train.labels[:10].tolist() == labels:
            raise DataError(f"{folder} holds {other}, not {name}")
    return train, test


def _read_split(folder: Path, prefix: str) -> Split:
    pixels, labels = _read(folder, f"{prefix}-images"), _read(folder, f"{prefix}-labels")
    if pixels.shape[1:] != (28, 28):
        raise DataError(f"the {prefix} images in {folder} are {pixels.shape[1]}x{pixels.shape[2]}, not 28x28")
    if len(pixels) != len(labels):
        raise DataError(f"{folder} has {len(pixels)} {prefix} images but {len(labels)} labels")
    return Split(pixels[:, None], labels.astype(np.int64))


def _dimensions(stem: str) -> int:
    return 3 if stem.endswith("images") else 1


def _find(folder: Path, stem: str) -> Path | None:
    # Some unpackers write a dot before "idx", or make a folder for each file.
    names = [f"{stem}{dash}idx{_dimensions(stem)}-ubyte{end}" for end in ("", ".gz") for dash in "-."]
    places = [folder, *(folder / name for name in names)]
    return next((place / name for place in places for name in names if (place / name).is_file()), None)


def _read(folder: Path, stem: str) -> NDArray[np.uint8]:
    dimensions = _dimensions(stem)
    path = _find(folder, stem)
    if path is None:
        raise DataError(f"{folder} lacks {stem}-idx{dimensions}-ubyte[.gz]")
    content = path.read_bytes()
    try:
        # By content, not by name: browsers unpack a download and keep its ending.
        while content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (EOFError, OSError, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged ({error})") from error
    header = 4 + 4 * dimensions
    if len(content) < header or content[:4] != bytes([0, 0, 8, dimensions]):
        raise DataError(f"{path} is truncated, or is not an idx file")
    shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
    if len(content) != (size := header + math.prod(shape)):
        raise DataError(f"{path} is truncated or damaged: it has {len(content):,} bytes, not {size:,}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
