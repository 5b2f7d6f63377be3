"""CIFAR-10 and CIFAR-100 in their Python or binary layout, unpacked or in their archive."""

import gzip
import io
import pickle
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.workloads.images import DataError, Split

_PIXELS = 3 * 32 * 32


@dataclass(frozen=True)
class _Layout:
    files: dict[str, int]  # each file's samples in the official set; the test file comes last
    folders: tuple[str, ...]
    archives: tuple[str, ...]
    label_key: str
    label_bytes: int


_LAYOUTS = {
    "cifar10": _Layout(
        dict.fromkeys([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], 10_000),
        ("cifar-10-batches-bin", "cifar-10-batches-py"),
        ("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz"),
        "labels",
        1,
    ),
    "cifar100": _Layout(
        {"train": 50_000, "test": 10_000},
        ("cifar-100-binary", "cifar-100-python"),
        ("cifar-100-binary.tar.gz", "cifar-100-python.tar.gz"),
        "fine_labels",
        2,
    ),
}


def read_cifar(name: str, root: Path) -> tuple[Split, Split]:
    layout = _LAYOUTS[name]
    place, contents = _contents(layout, root)
    parts = []
    for stem in layout.files:
        if f"{stem}.bin" in contents:
            parts.append(_from_binary(contents.pop(f"{stem}.bin"), layout, place / f"{stem}.bin"))
        elif stem in contents:
            parts.append(_from_pickle(contents.pop(stem), layout, place / stem))
        else:
            raise DataError(f"{place} lacks {stem}[.bin]")
    # A binary file has no header, so a cut between two records shows only beside the other files.
    official = any(len(part) == count for part, count in zip(parts, layout.files.values(), strict=True))
    *train, test = parts
    for part, (stem, count) in zip(parts, layout.files.items(), strict=True):
        expected = count if official else len(test) if part is test else max(map(len, train))
        if len(part) != expected:
            raise DataError(f"{stem} in {place} is truncated: it has {len(part):,} images, not {expected:,}")
    pixels, labels = np.concatenate([p.pixels for p in train]), np.concatenate([p.labels for p in train])
    return Split(pixels, labels), test


def _contents(layout: _Layout, root: Path) -> tuple[Path, dict[str, bytes]]:
    names = [stem + suffix for stem in layout.files for suffix in ("", ".bin")]
    for folder in [root, *(root / name for name in layout.folders)]:
        if present := [name for name in names if (folder / name).is_file()]:
            return folder, {name: (folder / name).read_bytes() for name in present}
    for archive in (root / name for name in layout.archives if (root / name).is_file()):
        try:
            # Unpacked whole, because tarfile stops before gzip's checksum.
            with tarfile.open(fileobj=io.BytesIO(gzip.decompress(archive.read_bytes()))) as tar:
                members = ((Path(member.name).name, member) for member in tar if member.isfile())
                files = ((name, tar.extractfile(member)) for name, member in members if name in names)
                return archive, {name: file.read() for name, file in files if file}
        except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{archive} is truncated or damaged ({error})") from error
    raise DataError(f"it holds none of {names[0]}[.bin], {', '.join(layout.folders + layout.archives)}")


def _from_binary(content: bytes, layout: _Layout, path: Path) -> Split:
    record = layout.label_bytes + _PIXELS
    if not content or len(content) % record:
        raise DataError(f"{path} is truncated: {len(content):,} bytes are not whole records of {record:,}")
    rows = np.frombuffer(content, np.uint8).reshape(-1, record)
    labels = rows[:, layout.label_bytes - 1].astype(np.int64)
    return Split(rows[:, layout.label_bytes :].reshape(-1, 3, 32, 32), labels)


def _from_pickle(content: bytes, layout: _Layout, path: Path) -> Split:
    try:
        loaded = _InertUnpickler(io.BytesIO(content), encoding="bytes").load()
        batch = {_text(key): value for key, value in loaded.items()}
        labels = batch[layout.label_key]
        labels = np.array(labels.values if isinstance(labels, _Array) else labels, np.int64).reshape(-1)
        pixels = batch["data"].values
        if pixels.dtype != np.uint8 or pixels.shape != (len(labels), _PIXELS):
            raise ValueError(f"{len(labels)} labels for {pixels.dtype} pixels of shape {pixels.shape}")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"{path} is truncated, or is not a CIFAR batch ({error})") from error
    return Split(pixels.reshape(-1, 3, 32, 32), labels)


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


class _Dtype:
    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = _text(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = _text(state[1]) + self.code


class _Array:
    """Stands in for numpy's constructors, which could be made to treat a file's bytes as objects."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) >= 4:  # protocol 5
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
