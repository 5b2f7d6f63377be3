"""The files of the public sets of images: MNIST's idx format, and CIFAR's binary and pickled batches.

torchvision's readers would not do. They take one layout each, do not name a damaged file, and give CIFAR's
batches to `pickle.load`, which runs any code that a file asks for.
"""

import gzip
import io
import math
import pickle
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness.workloads.data import DataError, Split

_CIFAR_PIXELS = 3 * 32 * 32
_IDX_FOLDERS = {
    "mnist": ("MNIST", "mnist"),
    "fashion_mnist": ("FashionMNIST", "fashion_mnist", "fashion-mnist"),
}
# The two sets have the same file names, so only their content tells them apart.
_FIRST_LABELS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]}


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


@dataclass(frozen=True)
class _CifarLayout:
    """What a CIFAR set's files, folders and archives are called, and where a batch has its labels."""

    files: dict[str, int]  # each file's samples in the official set; the test file comes last
    folders: tuple[str, ...]
    archives: tuple[str, ...]
    label_key: str  # in a pickled batch
    label_bytes: int  # before each image of a binary batch; the last is the label


_CIFAR_LAYOUTS = {
    "cifar10": _CifarLayout(
        dict.fromkeys([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], 10_000),
        ("cifar-10-batches-bin", "cifar-10-batches-py"),
        ("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz"),
        label_key="labels",
        label_bytes=1,
    ),
    "cifar100": _CifarLayout(
        {"train": 50_000, "test": 10_000},
        ("cifar-100-binary", "cifar-100-python"),
        ("cifar-100-binary.tar.gz", "cifar-100-python.tar.gz"),
        label_key="fine_labels",
        label_bytes=2,
    ),
}


def read_cifar(name: str, root: Path) -> tuple[Split, Split]:
    """Read CIFAR-10 or CIFAR-100, binary or pickled, from `root`, its usual folder or its archive."""
    layout = _CIFAR_LAYOUTS[name]
    place, contents = _find_cifar(layout, root)
    parts = {}
    for stem in layout.files:
        if f"{stem}.bin" in contents:
            parts[stem] = _from_binary(contents.pop(f"{stem}.bin"), layout, place / f"{stem}.bin")
        elif stem in contents:
            parts[stem] = _from_pickle(contents.pop(stem), layout, place / stem)
        else:
            raise DataError(f"{place} lacks {stem}[.bin]")
    *train, test = parts.values()
    # A binary file has no header, so a cut between two records shows only beside the other files.
    if any(len(part) == layout.files[stem] for stem, part in parts.items()):
        sizes = layout.files
    else:
        sizes = {stem: len(test) if part is test else max(map(len, train)) for stem, part in parts.items()}
    for stem, part in parts.items():
        if len(part) != sizes[stem]:
            raise DataError(
                f"{stem} in {place} is truncated: it has {len(part):,} images, not {sizes[stem]:,}"
            )
    return Split(np.concatenate([p.pixels for p in train]), np.concatenate([p.labels for p in train])), test


def _find_cifar(layout: _CifarLayout, root: Path) -> tuple[Path, dict[str, bytes]]:
    """Return the folder or archive that holds the batches, and the content of each by its name."""
    names = [stem + suffix for stem in layout.files for suffix in ("", ".bin")]
    for folder in [root, *(root / name for name in layout.folders)]:
        present = [name for name in names if (folder / name).is_file()]
        if present:
            return folder, {name: (folder / name).read_bytes() for name in present}
    for archive in (root / name for name in layout.archives if (root / name).is_file()):
        try:
            # It is unpacked whole, because tarfile stops before gzip's checksum.
            with tarfile.open(fileobj=io.BytesIO(gzip.decompress(archive.read_bytes()))) as tar:
                members = ((Path(member.name).name, member) for member in tar if member.isfile())
                files = ((name, tar.extractfile(member)) for name, member in members if name in names)
                return archive, {name: file.read() for name, file in files if file}
        except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{archive} is truncated or damaged ({error})") from error
    raise DataError(f"it holds none of {names[0]}[.bin], {', '.join(layout.folders + layout.archives)}")


def _from_binary(content: bytes, layout: _CifarLayout, path: Path) -> Split:
    record = layout.label_bytes + _CIFAR_PIXELS
    if not content or len(content) % record:
        raise DataError(f"{path} is truncated: {len(content):,} bytes are not whole records of {record:,}")
    rows = np.frombuffer(content, np.uint8).reshape(-1, record)
    labels = rows[:, layout.label_bytes - 1].astype(np.int64)
    return Split(rows[:, layout.label_bytes :].reshape(-1, 3, 32, 32), labels)


def _from_pickle(content: bytes, layout: _CifarLayout, path: Path) -> Split:
    try:
        loaded = _InertUnpickler(io.BytesIO(content), encoding="bytes").load()
        batch = {_text(key): value for key, value in loaded.items()}
        labels = batch[layout.label_key]
        labels = np.array(labels.values if isinstance(labels, _Array) else labels, np.int64).reshape(-1)
        pixels = batch["data"].values
        if pixels.dtype != np.uint8 or pixels.shape != (len(labels), _CIFAR_PIXELS):
            raise ValueError(f"{len(labels)} labels for {pixels.dtype} pixels of shape {pixels.shape}")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"{path} is truncated, or is not a CIFAR batch ({error})") from error
    return Split(pixels.reshape(-1, 3, 32, 32), labels)


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


class _Dtype:
    """Stands in for a pickled `numpy.dtype`, and keeps only its code, such as <i8."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = _text(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = _text(state[1]) + self.code


class _Array:
    """Stands in for numpy's constructors, which could be made to treat a file's bytes as objects."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) >= 4:  # Pickle's protocol 5 passes all here, and the others to __setstate__.
            content, dtype, shape, order = arguments[:4]
            self.__setstate__((1, shape, dtype, order == "F", content))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        if dtype.code[1] not in "iu":
            raise pickle.UnpicklingError(f"it holds an array of type {dtype.code}, not of whole numbers")
        self.values = np.frombuffer(content, dtype.code).reshape(shape, order="F" if fortran else "C")


class _InertUnpickler(pickle.Unpickler):
    """Builds containers, numbers and integer arrays. It imports nothing that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            if name in ("ndarray", "_reconstruct", "_frombuffer"):
                return lambda *arguments: _Array(*arguments)
            if name == "dtype":
                return lambda *arguments: _Dtype(*arguments)
            if name == "scalar":
                return lambda dtype, content: int(_Array(content, dtype, (), "C").values)
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and data may not run code")
