"""The release of BytePS that we build."""

from pathlib import Path

from bench.errors import BadInput
from bench.system.releases import Release, fetch

ARCHIVE_VARIABLE = "LOCKSTEP_BYTEPS_ARCHIVE"
RELEASE = Release(
    "byteps", "0.2.5.post15", "9d6a3c5be4c4b5a172739744bb32725c433f9a9f63794e1885e7376ff4eea99f"
)


def read_archive(release: Release, path: Path) -> bytes:
    fix = f"It must be {release.file_name} from {release.page}."
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read the BytePS archive {path}: {error.strerror}. {fix}") from error
    if not release.matches(content):
        raise BadInput(f"The BytePS archive {path} does not have the sha256 {release.sha256}. {fix}")
    return content


def downloaded(release: Release) -> bytes:
    try:
        return fetch(release).read_bytes()
    except BadInput as error:
        if release != RELEASE:
            raise
        raise BadInput(f"{error} Or pass backend.archive=PATH, or set {ARCHIVE_VARIABLE}=PATH.") from error
