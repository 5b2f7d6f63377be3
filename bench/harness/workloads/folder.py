"""`dataset=folder`: images with a folder for each class, as people keep them.

Every image is turned upright, fitted to one shape, and held in memory if the set is small enough. The order
of the files, and so the set's checksum, is the same on every file system.
"""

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
from bench.harness.workloads.data import DataError, Images, Split, validate_counts
from bench.harness.workloads.plan import Indices
from bench.system.console import progress

# A larger set stays on the disk, and so does one that would take over a quarter of the memory.
MOST_BYTES_HELD = 2**33
_BYTES_FOR_STATISTICS = 2**24
_IMAGES_HASHED = 32
_MOST_NAMED = 5
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic"),
)
_TRAIN = ("train", "training")
_TEST = ("test", "val", "valid", "validation", "testing")

Files = list[tuple[str, str]]  # each image's path, with the name of its class


class ImageFiles:
    """Images that are read when they are asked for.

    With `hashes_all`, the set has the checksum that it has on a machine with room to hold it.
    """

    def __init__(self, paths: Sequence[str], shape: Sequence[int], hashes_all: bool) -> None:
        self.shape = (len(paths), *shape)
        self._hashes_all = hashes_all
        # Forked ranks share one array. They would each copy a million strings as they touched them.
        self._paths = np.array(list(map(os.fsencode, paths)), np.bytes_)

    def __getitem__(self, indices: Indices | slice) -> NDArray[np.uint8]:
        paths = list(map(os.fsdecode, self._paths[indices].tolist()))
        pixels = np.empty((len(paths), *self.shape[1:]), np.uint8)
        for trouble in filter(None, map(_read_into, pixels, paths)):
            raise RunFailure(f"it cannot read the image {trouble}. Mend or replace it, and resume")
        return pixels

    def to_hash(self) -> Iterator[bytes]:
        if self._hashes_all:
            for start in range(0, len(self._paths), _IMAGES_HASHED):
                yield self[start : start + _IMAGES_HASHED].tobytes()
        else:  # Reading all might take hours.
            names = (os.fsdecode(path.rpartition(b"/")[2]) for path in self._paths.tolist())
            yield os.fsencode(_plain("/".join(names)))
            yield self[:: 1 + len(self._paths) // _IMAGES_HASHED].tobytes()


def read_folder(config: DatasetConfig, data_dir: str | None) -> Images:
    """Read the images under `data_dir`, and normalise them by the statistics of the first few."""
    shape = config.shape or []
    if not data_dir:
        raise BadInput("dataset=folder needs a folder, which holds one for each class. Add data_dir=FOLDER.")
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise BadInput(f"dataset.shape={as_typed(shape)} is not [1 or 3,height,width]. Use [3,64,64], say.")
    if math.prod(shape) > 2**30:
        raise BadInput(f"dataset.shape={as_typed(shape)} is over 1 GiB an image. Use a smaller shape.")
    try:
        return _read(Path(data_dir).expanduser(), config, shape)
    except (DataError, OSError) as error:
        raise BadInput(f"data_dir={data_dir} does not give dataset=folder: {error}. Mend that.") from error


def _read(root: Path, config: DatasetConfig, shape: Sequence[int]) -> Images:
    train, test, classes = _find_splits(root)
    validate_counts(config, len(train), len(test), root)
    train, test = train[: config.samples], test[: config.test_samples]
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[name] for _, name in train + test], np.int64)
    paths = [path for path, _ in train + test]
    parts = slice(len(train)), slice(len(train), None)
    sampled = min(len(train), 1 + _BYTES_FOR_STATISTICS // math.prod(shape))
    size = len(paths) * math.prod(shape)
    if size <= min(MOST_BYTES_HELD, psutil.virtual_memory().total // 4):
        pixels = _decoded(paths, shape)
        splits = [Split(pixels[part], labels[part]) for part in parts]
    else:
        pixels = _decoded(paths[:sampled], shape)
        splits = [
            Split(ImageFiles(paths[part], shape, size <= MOST_BYTES_HELD), labels[part]) for part in parts
        ]
    some = pixels[:sampled] / 255
    mean, std = some.mean((0, 2, 3)), some.std((0, 2, 3)).clip(1 / 255)
    return Images(splits[0], splits[1], len(classes), tuple(mean.tolist()), tuple(std.tolist()))


def _find_splits(root: Path) -> tuple[Files, Files, list[str]]:
    """Return the training files, the test files and the names of the classes."""
    # A folder is a split only if it has folders of its own, since a class may be called train.
    splits = {
        folder.name.lower(): folder
        for folder in _folders(root)
        if folder.name.lower() in _TRAIN + _TEST and _folders(folder)
    }
    home = next((splits[name] for name in _TRAIN if name in splits), root)
    train = _files(home)
    test: Files = []
    for name in _TEST:
        if name in splits and home != root:
            test = test or _files(splits[name])
    classes = sorted({name for _, name in train})
    if len(classes) < 2:
        raise DataError(
            f"{home} needs a folder of images for each of two classes or more, and has {len(classes)}"
        )
    unknown = {name for _, name in test} - set(classes)
    if unknown:
        raise DataError(f"the class {min(unknown)} has test images, but none in {home}")
    return train, test, classes


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def _plain(name: str) -> str:
    """Normalise a name, since macOS spells an accent in other bytes than Linux does."""
    return unicodedata.normalize("NFC", name)


def _folders(root: Path) -> list[Path]:
    return [path for path in root.iterdir() if path.is_dir() and _is_shown(path.name)]


def _files(home: Path) -> Files:
    """List a split's images in a fixed random order, so that the first N hold every class."""
    names = {folder: _plain(folder.name) for folder in _folders(home)}
    found = [(path, name) for folder, name in names.items() for path in _images(folder, {home.resolve()})]
    found.sort(key=lambda entry: _plain(entry[0]))
    return [found[index] for index in np.random.RandomState(0).permutation(len(found))]


def _images(folder: Path, above: set[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real not in above:  # A link may lead back up.
        for entry in os.scandir(folder):
            if _is_shown(entry.name) and entry.is_dir():
                yield from _images(Path(entry), above | {real})
            elif _is_shown(entry.name) and entry.name.lower().endswith(_SUFFIXES):
                yield entry.path


def _decoded(paths: Sequence[str], shape: Sequence[int]) -> NDArray[np.uint8]:
    """Read these images on all cores, and name those that cannot be read."""
    pixels = np.empty((len(paths), *shape), np.uint8)
    unreadable = []
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        with progress("Reading images") as advance:
            for done, trouble in enumerate(pool.map(_read_into, pixels, paths), 1):
                if trouble:
                    unreadable.append(trouble)
                if done % 500 == 0:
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
    """Fill `pixels` with an image, scaled and cropped to fit. Return what went wrong, or None."""
    channels, height, width = pixels.shape
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode in ("I", "F") and opened.format == "TIFF":
            raise ValueError("its 32-bit values have no fixed range")
        if image.mode.startswith("I"):  # It has 16 bits, which Pillow would clip and not scale.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        pixels[...] = np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
    except Exception as error:  # A damaged file can raise nearly anything.
        return f"{path} ({error if type(error) is ValueError else type(error).__name__})"
    return None
