"""`dataset=folder`: images with a folder for each class, as people keep them."""

import math
import os
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bench.config.schema import DatasetConfig
from bench.errors import BadInput, as_typed, listed
from bench.system.progress import progress
from bench.workloads.images import DataError, Images, Split

MAX_BYTES = 2**33
_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
}
_TRAIN, _TEST = ("train", "training"), ("test", "val", "valid", "validation", "testing")
_MOST_NAMED = 5

Files = list[tuple[Path, str]]  # each with its class


def read_folder(root: Path, config: DatasetConfig) -> Images:
    shape = config.shape or []
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise BadInput(f"dataset.shape={as_typed(shape)} is not [1 or 3,height,width]. Use [3,64,64], say.")
    parts = {
        folder.name.lower(): folder for folder in _folders(root) if _folders(folder)
    }  # train may be a class
    train = _files(home := next((parts[name] for name in _TRAIN if name in parts), root))
    test = next(filter(None, (_files(parts[name]) for name in _TEST if name in parts and home != root)), [])
    classes = sorted({name for _, name in train})
    if len(classes) < 2:
        raise DataError(
            f"{home} needs a folder of images for each of two classes or more, and has {len(classes)}"
        )
    if unknown := {name for _, name in test} - set(classes):
        raise DataError(f"the class {min(unknown)} has test images, but none in {home}")
    for key, count, files in (
        ("samples", config.samples, train),
        ("test_samples", config.test_samples, test),
    ):
        if (count or 0) > len(files):
            raise BadInput(f"dataset.{key}={count} is more than {root} has. Use {len(files)} or fewer.")
    train, test = train[: config.samples], test[: config.test_samples]
    if (len(train) + len(test)) * math.prod(shape) > MAX_BYTES:
        raise BadInput(
            f"{len(train) + len(test):,} images of dataset.shape={as_typed(shape)} are more than "
            f"{MAX_BYTES >> 30} GiB. Use a smaller shape, fewer dataset.samples, or dataset=custom."
        )
    pixels = _decoded([path for path, _ in train + test], shape)
    numbers = {name: number for number, name in enumerate(classes)}
    labels, cut = np.array([numbers[name] for _, name in train + test], np.int64), len(train)
    some = pixels[:cut][: 1 + 2**24 // math.prod(shape)] / 255
    mean, std = some.mean((0, 2, 3)), some.std((0, 2, 3)).clip(1 / 255)
    splits = Split(pixels[:cut], labels[:cut]), Split(pixels[cut:], labels[cut:])
    return Images(*splits, len(classes), tuple(mean.tolist()), tuple(std.tolist()))


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def _plain(name: str) -> str:
    """macOS spells an accent in other bytes than Linux does."""
    return unicodedata.normalize("NFC", name)


def _folders(root: Path) -> list[Path]:
    return [path for path in root.iterdir() if path.is_dir() and _is_shown(path.name)]


def _files(home: Path) -> Files:
    """In a fixed random order, so that the first N hold every class."""
    found = [
        (path, _plain(folder.name)) for folder in _folders(home) for path in _images(folder, {home.resolve()})
    ]
    found.sort(key=lambda entry: _plain(str(entry[0])))
    return [found[index] for index in np.random.RandomState(0).permutation(len(found))]


def _images(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # a link may lead back up
        for entry in os.scandir(folder):
            if _is_shown(entry.name) and entry.is_dir():
                yield from _images(Path(entry), above | {real})
            elif _is_shown(entry.name) and Path(entry).suffix.lower() in _SUFFIXES:
                yield Path(entry)


def _decoded(paths: Sequence[Path], shape: Sequence[int]) -> NDArray[np.uint8]:
    pixels = np.empty((len(paths), *shape), np.uint8)

    def trouble(index: int) -> str | None:
        try:
            pixels[index] = _fitted(paths[index], *shape)
        except Exception as error:  # a damaged file can raise nearly anything
            return f"{paths[index]} ({error if type(error) is ValueError else type(error).__name__})"
        return None

    unreadable, pool = [], ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        with progress("Reading images") as advance:
            for done, said in enumerate(pool.map(trouble, range(len(paths))), 1):
                unreadable += [said] if said else []
                if not done % 500:
                    advance(done, len(paths))
    finally:
        pool.shutdown(cancel_futures=True)
    if unreadable:
        named = sorted(unreadable)[:_MOST_NAMED]
        if len(unreadable) > _MOST_NAMED:
            named.append(f"{len(unreadable) - _MOST_NAMED} more")
        raise DataError(f"it cannot read {listed(named)}")
    return pixels


def _fitted(path: Path, channels: int, height: int, width: int) -> NDArray[np.uint8]:
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode in ("I", "F") and opened.format == "TIFF":
        raise ValueError("its 32-bit values have no fixed range")
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(
        image.convert("RGB" if channels == 3 else "L"), (width, height), Image.Resampling.BILINEAR
    )
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
