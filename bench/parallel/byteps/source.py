"""The releases of BytePS that we build, and our patches to them."""

from pathlib import Path

from bench.system.cache import Release

ARCHIVE_VARIABLE = "LOCKSTEP_BYTEPS_ARCHIVE"
RELEASE = Release(
    "byteps", "0.2.5.post15", "9d6a3c5be4c4b5a172739744bb32725c433f9a9f63794e1885e7376ff4eea99f"
)
PATCHES = tuple(sorted((Path(__file__).parent / "patches").glob("*.patch")))
# An older release, whose "average" is the sum: it divides out of place, and drops the result.
SUMMING_RELEASE = Release(
    "byteps", "0.2.5.post1", "78a8f581c8db6c4c6d9044f88f7d6f6c15757f5d56a7912449dec5aa94c4c7a7"
)
# Its runs use only BytePS's wrappers. The later patches serve the tuned backend, or code that it lacks.
SUMMING_PATCHES = tuple(patch for patch in PATCHES if patch.stem < "08")
