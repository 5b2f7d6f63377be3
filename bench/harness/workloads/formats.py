"""The files of the public sets of images: MNIST's idx format, and CIFAR's binary and pickled batches.

torchvision's readers would not do. They take one layout each, do not name a damaged file, and give CIFAR's
batches to `pickle.load`, which runs any code that a file asks for.
"""

import gzip
import io
import math
import os
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness.workloads.data import DataError, Split

_IDX_FOLDERS = {
    "mnist": ("MNIST", "mnist"),
    "fashion_mnist": ("FashionMNIST", "fashion_mnist", "fashion-mnist"),
}
# The two sets have the same file names, so only their content tells them apart.
_FIRST_LABELS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]}
_CIFAR_PIXELS = 3 * 32 * 32
# Each file's samples in the official set. The test file comes last.
_CIFAR_FILES = {
    "cifar10": dict.fromkeys([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], 10_000),
    "cifar100": {"train": 50_000, "test": 10_000},
}
_CIFAR_FOLDERS = {
    "cifar10": ("cifar-10-batches-bin", "cifar-10-batches-py"),
    "cifar100": ("cifar-100-binary", "cifar-100-python"),
}


def read_idx_set(name: str, root: Path) -> tuple[Split, Split]:
    """Read MNIST or Fashion-MNIST, gzipped or not, from `root` or from one of the usual folders in it."""
    places = [f"{folder}/{raw}" for folder in _IDX_FOLDERS[name] for raw in ("raw", "")]
    stems = ("train-images", "train-labels", "t10k-images", "t10k-labels")
    for folder in (root / place for place in (*places, "", "raw")):
        if any(_find_idx(folder, stem) for stem in stems):
            break
    else:
        raise DataError(f"neither it nor its {places[0]} holds train-images-idx3-ubyte[.gz]")
    train, test = _read_idx_split(folder, "train"), _read_idx_split(folder, "t10k")
    for other, labels in _FIRST_LABELS.items():
        if other != name and train.labels[:10].tolist() == labels:
            raise DataError(f"{folder} holds {other}, not {name}")
    return train, test


def _read_idx_split(folder: Path, prefix: str) -> Split:
    pixels = _read_idx(folder, f"{prefix}-images", dimensions=3)
    labels = _read_idx(folder, f"{prefix}-labels", dimensions=1)
    if pixels.shape[1:] != (28, 28):
        raise DataError(f"the {prefix} images in {folder} are {pixels.shape[1]}x{pixels.shape[2]}, not 28x28")
    if len(pixels) != len(labels):
        raise DataError(f"{folder} has {len(pixels)} {prefix} images but {len(labels)} labels")
    return Split(pixels[:, None], labels.astype(np.int64))


def _find_idx(folder: Path, stem: str) -> Path | None:
    # Some unpackers write a dot before "idx", or make a folder for each file.
    names = [f"{stem}{dash}idx{n}-ubyte{end}" for end in ("", ".gz") for dash in "-." for n in (1, 3)]
    places = [folder, *(folder / name for name in names)]
    return next((place / name for place in places for name in names if (place / name).is_file()), None)


def _read_idx(folder: Path, stem: str, dimensions: int) -> NDArray[np.uint8]:
    path = _find_idx(folder, stem)
    if path is None:
        raise DataError(f"{folder} lacks {stem}-idx{dimensions}-ubyte[.gz]")
    content = path.read_bytes()
    try:
        # The name is no guide, since browsers unpack a download and keep its ending.
        while content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (EOFError, OSError, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged ({error})") from error
    header = 4 + 4 * dimensions
    if len(content) < header or content[:4] != bytes([0, 0, 8, dimensions]):
        raise DataError(f"{path} is truncated, or is not an idx file")
    shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
    size = header + math.prod(shape)
    if len(content) != size:
        raise DataError(f"{path} is truncated or damaged: it has {len(content):,} bytes, not {size:,}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def read_cifar(name: str, root: Path) -> tuple[Split, Split]:
    """Read CIFAR-10 or CIFAR-100, binary or pickled, from `root`, its usual folder or its archive."""
    sizes = _CIFAR_FILES[name]
    place, contents = _find_cifar(name, root)
    parts = {}
    for stem in sizes:
        if f"{stem}.bin" in contents:
            parts[stem] = _from_binary(name, contents.pop(f"{stem}.bin"), place / f"{stem}.bin")
        elif stem in contents:
            parts[stem] = _from_pickle(name, contents.pop(stem), place / stem)
        else:
            raise DataError(f"{place} lacks {stem}[.bin]")
    *train, test = parts.values()
    # A binary file has no header, so a cut between two records shows only beside the other files.
    if not any(len(part) == sizes[stem] for stem, part in parts.items()):  # It is a smaller set.
        sizes = {stem: len(test) if part is test else max(map(len, train)) for stem, part in parts.items()}
    for stem, part in parts.items():
        if len(part) != sizes[stem]:
            raise DataError(f"{place / stem} is truncated: it has {len(part):,} images, not {sizes[stem]:,}")
    return Split(np.concatenate([p.pixels for p in train]), np.concatenate([p.labels for p in train])), test


def _find_cifar(name: str, root: Path) -> tuple[Path, dict[str, bytes]]:
    """Return the folder or archive that holds the batches, and the content of each by its name."""
    wanted = [stem + suffix for stem in _CIFAR_FILES[name] for suffix in ("", ".bin")]
    archives = [f"cifar-{name.removeprefix('cifar')}-{kind}.tar.gz" for kind in ("binary", "python")]
    for folder in (root / place for place in ("", *_CIFAR_FOLDERS[name])):
        present = {file: (folder / file).read_bytes() for file in wanted if (folder / file).is_file()}
        if present:
            return folder, present
    for archive in (root / file for file in archives if (root / file).is_file()):
        try:
            # It is unpacked whole, because tarfile stops before gzip's checksum.
            with tarfile.open(fileobj=io.BytesIO(gzip.decompress(archive.read_bytes()))) as tar:
                files = {Path(member.name).name: tar.extractfile(member) for member in tar if member.isfile()}
                return archive, {key: file.read() for key, file in files.items() if file and key in wanted}
        except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{archive} is truncated or damaged ({error})") from error
    raise DataError(f"it holds none of {wanted[0]}[.bin], {', '.join([*_CIFAR_FOLDERS[name], *archives])}")


def _from_binary(name: str, content: bytes, path: Path) -> Split:
    """Read records of a label and an image each. CIFAR-100's begin with a coarser label."""
    record = _CIFAR_PIXELS + (1 if name == "cifar10" else 2)
    if not content or len(content) % record:
        raise DataError(f"{path} is truncated: {len(content):,} bytes are not whole records of {record:,}")
    rows = np.frombuffer(content, np.uint8).reshape(-1, record)
    labels = rows[:, -_CIFAR_PIXELS - 1].astype(np.int64)
    return Split(rows[:, -_CIFAR_PIXELS:].reshape(-1, 3, 32, 32), labels)


def _from_pickle(name: str, content: bytes, path: Path) -> Split:
    try:
        loaded = _InertUnpickler(io.BytesIO(content), encoding="bytes").load()
        batch = {os.fsdecode(key): value for key, value in loaded.items()}  # Python 2's keys are bytes.
        pixels = batch["data"].values
        labels = batch["labels" if name == "cifar10" else "fine_labels"]
        labels = np.array(labels.values if isinstance(labels, _InertArray) else labels, np.int64).reshape(-1)
        if pixels.dtype != np.uint8 or pixels.shape != (len(labels), _CIFAR_PIXELS):
            raise ValueError(f"{len(labels)} labels for {pixels.dtype} pixels of shape {pixels.shape}")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"{path} is truncated, or is not a CIFAR batch ({error})") from error
    return Split(pixels.reshape(-1, 3, 32, 32), labels)


class _InertType:
    """Keeps what a pickle passes for a dtype."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = os.fsdecode(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = os.fsdecode(state[1]) + self.code  # The byte order comes first.


class _InertArray:
    """Stands in for numpy's constructors, which could be made to take a file's bytes for objects."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) >= 4:  # From protocol 5 on, the constructor gets all of it.
            self.values = _whole_numbers(*arguments[:4])

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.values = _whole_numbers(content, dtype, shape, "F" if is_fortran else "C")


def _whole_numbers(content: bytes, dtype: _InertType, shape: Any = (), order: Any = "C") -> NDArray[Any]:
    if dtype.code[1] not in "iu":
        raise pickle.UnpicklingError(f"it holds an array of type {dtype.code}, not of whole numbers")
    return np.frombuffer(content, dtype.code).reshape(shape, order=order)


class _InertUnpickler(pickle.Unpickler):
    """Builds containers, numbers and stand-ins for arrays. It imports nothing that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            if name in ("ndarray", "_reconstruct", "_frombuffer"):
                return lambda *arguments: _InertArray(*arguments)
            if name == "dtype":
                return lambda *arguments: _InertType(*arguments)
            if name == "scalar":
                return lambda dtype, content: int(_whole_numbers(content, dtype))
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and data may not run code")
