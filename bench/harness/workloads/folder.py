"""`dataset=folder`: images with a folder for each class, as people keep them."""

import math
import os
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bench.config.schema import DatasetConfig
from bench.errors import BadInput, RunFailure, as_typed, listed
from bench.harness.workloads.images import DataError, Images, Pixels, Split
from bench.system.progress import progress

# A larger set stays on the disk, and so does one that would take over a quarter of the memory.
MOST_BYTES_HELD = 2**33
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic"),
)
_TRAIN, _TEST = ("train", "training"), ("test", "val", "valid", "validation", "testing")
_MOST_NAMED = 5
_MOST_BYTES_AN_IMAGE = 2**30

_IMAGES_HASHED = 32

Files = list[tuple[str, str]]  # each with its class


class ImageFiles:
    """Images that are read when they are asked for."""

    def __init__(self, paths: Sequence[str], shape: Sequence[int], hashes_all: bool) -> None:
        """With `hashes_all`, the set has the checksum that it has on a machine with room for it."""
        self.shape, self._hashes_all = (len(paths), *shape), hashes_all
        # In one array, which forked ranks share. They would each copy a million strings as they touched them.
        self._paths = np.array(list(map(os.fsencode, paths)), np.bytes_)

    def __getitem__(self, indices: NDArray[np.int64] | slice) -> NDArray[np.uint8]:
        paths = list(map(os.fsdecode, self._paths[indices].tolist()))
        pixels = np.empty((len(paths), *self.shape[1:]), np.uint8)
        for index, path in enumerate(paths):
            if trouble := _read_into(pixels[index], path):
                raise RunFailure(f"it cannot read the image {trouble}. Mend or replace it, and resume")
        return pixels

    def to_hash(self) -> Iterator[bytes]:
        if self._hashes_all:
            yield from (
                self[n : n + _IMAGES_HASHED].tobytes() for n in range(0, len(self._paths), _IMAGES_HASHED)
            )
        else:  # reading all might take hours
            names = (os.fsdecode(path.rpartition(b"/")[2]) for path in self._paths.tolist())
            yield os.fsencode(_plain("/".join(names)))
            yield self[:: 1 + len(self._paths) // _IMAGES_HASHED].tobytes()


def read_folder(root: Path, config: DatasetConfig) -> Images:
    shape = config.shape or []
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise BadInput(f"dataset.shape={as_typed(shape)} is not [1 or 3,height,width]. Use [3,64,64], say.")
    if math.prod(shape) > _MOST_BYTES_AN_IMAGE:
        raise BadInput(
            f"dataset.shape={as_typed(shape)} is over {_MOST_BYTES_AN_IMAGE >> 20} MiB. Use a smaller shape."
        )
    # Only those with folders of their own, since a class may be called train.
    named = {
        folder.name.lower(): folder for folder in _folders(root) if folder.name.lower() in _TRAIN + _TEST
    }
    named = {name: folder for name, folder in named.items() if _folders(folder)}
    train = _files(home := next((named[name] for name in _TRAIN if name in named), root))
    test = next(filter(None, (_files(named[name]) for name in _TEST if name in named and home != root)), [])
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
    numbers = {name: number for number, name in enumerate(classes)}
    labels, cut = np.array([numbers[name] for _, name in train + test], np.int64), len(train)
    paths, sampled = [path for path, _ in train + test], min(cut, 1 + 2**24 // math.prod(shape))
    parts: tuple[Pixels, Pixels]
    is_small = (size := len(paths) * math.prod(shape)) <= MOST_BYTES_HELD
    if is_small and size <= psutil.virtual_memory().total // 4:
        pixels = _decoded(paths, shape)
        parts, some = (pixels[:cut], pixels[cut:]), pixels[:sampled] / 255
    else:
        parts = ImageFiles(paths[:cut], shape, is_small), ImageFiles(paths[cut:], shape, is_small)
        some = _decoded(paths[:sampled], shape) / 255
    mean, std = some.mean((0, 2, 3)), some.std((0, 2, 3)).clip(1 / 255)
    splits = Split(parts[0], labels[:cut]), Split(parts[1], labels[cut:])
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
    names = {folder: _plain(folder.name) for folder in _folders(home)}
    found = [(path, name) for folder, name in names.items() for path in _images(folder, {home.resolve()})]
    found.sort(key=lambda entry: _plain(entry[0]))
    return [found[index] for index in np.random.RandomState(0).permutation(len(found))]


def _images(folder: Path, above: set[Path]) -> Iterator[str]:
    if (real := folder.resolve()) not in above:  # a link may lead back up
        for entry in os.scandir(folder):
            if _is_shown(entry.name) and entry.is_dir():
                yield from _images(Path(entry), above | {real})
            elif _is_shown(entry.name) and entry.name.lower().endswith(_SUFFIXES):
                yield entry.path


def _decoded(paths: Sequence[str], shape: Sequence[int]) -> NDArray[np.uint8]:
    pixels = np.empty((len(paths), *shape), np.uint8)

    unreadable, pool = [], ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        with progress("Reading images") as advance:
            for done, said in enumerate(pool.map(_read_into, pixels, paths), 1):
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


def _read_into(pixels: NDArray[np.uint8], path: str) -> str | None:
    """Returns the trouble, if there is any."""
    try:
        pixels[...] = _fitted(path, *pixels.shape)
    except Exception as error:  # a damaged file can raise nearly anything
        return f"{path} ({error if type(error) is ValueError else type(error).__name__})"
    return None


def _fitted(path: str, channels: int, height: int, width: int) -> NDArray[np.uint8]:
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
