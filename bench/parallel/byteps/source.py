"""The releases of BytePS that we build, and our patches to them."""

import re
from pathlib import Path

from bench.errors import BadInput
from bench.system.cache import Release, fetch

ARCHIVE_VARIABLE = "LOCKSTEP_BYTEPS_ARCHIVE"
RELEASE = Release(
    "byteps", "0.2.5.post15", "9d6a3c5be4c4b5a172739744bb32725c433f9a9f63794e1885e7376ff4eea99f"
)
PATCHES = tuple(sorted((Path(__file__).parent / "patches").glob("*.patch")))
# An older release, whose "average" is the sum: it divides out of place, and drops the result.
SUMMING_RELEASE = Release(
    "byteps", "0.2.5.post1", "78a8f581c8db6c4c6d9044f88f7d6f6c15757f5d56a7912449dec5aa94c4c7a7"
)
SUMMING_PATCHES = tuple(patch for patch in PATCHES if patch.stem != "09-integral-type")


def read_archive(release: Release, path: Path) -> bytes:
    """Read the user's own copy of a release, and refuse any other file."""
    fix = f"It must be {release.file_name} from {release.page}."
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read the BytePS archive {path}: {error.strerror}. {fix}") from error
    if not release.matches(content):
        raise BadInput(f"The BytePS archive {path} does not have the sha256 {release.sha256}. {fix}")
    return content


def downloaded(release: Release) -> bytes:
    """Return a release's archive, from the cache or from pip's index."""
    try:
        return fetch(release).read_bytes()
    except BadInput as error:
        if release != RELEASE:
            raise
        raise BadInput(f"{error} Or pass backend.archive=PATH, or set {ARCHIVE_VARIABLE}=PATH.") from error


def apply_patch(patch: Path, tree: Path) -> None:
    """Apply a unified diff, on a machine that may have neither `patch` nor git.

    A hunk is placed by its text, nearest to its stated line, so any patch applies with or without the others.
    """
    sections = re.split(r"^--- \S+\n\+\+\+ b/(\S+)\n", patch.read_text("utf-8"), flags=re.MULTILINE)
    for name, body in zip(sections[1::2], sections[2::2], strict=True):
        target = tree / name
        lines = target.read_text("utf-8").splitlines() if target.exists() else []
        hunks = re.split(r"^@@ -\S+ \+(\d+)\S* @@.*\n", body, flags=re.MULTILINE)
        for start, hunk in zip(hunks[1::2], hunks[2::2], strict=True):
            old = [line[1:] for line in hunk.splitlines() if line[:1] in ("", " ", "-")]
            new = [line[1:] for line in hunk.splitlines() if line[:1] in ("", " ", "+")]
            places = [at for at in range(len(lines) + 1) if lines[at : at + len(old)] == old]
            if not places:
                raise ValueError(f"{patch.name} does not fit {name} near line {start}")
            _, at = min((abs(place + 1 - int(start)), place) for place in places)
            lines[at : at + len(old)] = new
        target.write_text("\n".join(lines) + "\n", "utf-8")
