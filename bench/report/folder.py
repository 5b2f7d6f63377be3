"""The folder that a report is written to, in which it replaces its own files and no others.

A report's page lists the files that came with it, each with a hash of its content. So a file is the report's
own only if the page lists it and nobody has changed it since.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.errors import BadInput

PAGE = "index.html"
_GENERATOR = b'content="Lockstep"'
_LISTING = re.compile(rb'<meta name="files" content="([^"]*)">')
# The page of an earlier release lists no files. These are all that such a release could write.
_UNLISTED = re.compile(
    r"(verdicts|predictions|(scaling|bandwidth|loss|split)(_([2-9]|1[0-6]))?|check_([1-9]\d?|100))\.png"
    r"|(checks|check_notes|check_tensors|runs|findings|conflicts|scaling|predictions|split|memory|bandwidth"
    r"|failed|unreadable|machines)\.(md|csv|json|tex)"
)


def listing(folder: Path) -> str:
    """Return the names and hashes of a folder's files, as a report's page lists them."""
    return " ".join(map(_entry, sorted(folder.iterdir())))


def own_files(out: Path) -> set[str]:
    """Return the names of the files in `out` that a report wrote, and that are still as it wrote them."""
    page = (out / PAGE).read_bytes() if (out / PAGE).is_file() else b""
    if _GENERATOR not in page[:500]:
        return set()
    files = [path for path in out.iterdir() if path.is_file()]
    found = _LISTING.search(page)
    if not found:
        return {PAGE, *(path.name for path in files if _UNLISTED.fullmatch(path.name))}
    entries = found[1].decode(errors="replace").split()
    names = {entry.partition(":")[0] for entry in entries}
    return {PAGE, *(path.name for path in files if path.name in names and _entry(path) in entries)}


@contextmanager
def replacing_report(out: Path) -> Iterator[Path]:
    """Yield a folder whose files then replace the report in `out`, which stays until the new one is whole."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=out) as staged:
            yield Path(staged)
            old, new = own_files(out), {path.name for path in Path(staged).iterdir()}
            taken = sorted(name for name in new - old if os.path.lexists(out / name))
            if taken:
                raise BadInput(
                    f"{out / taken[0]} is not from a report, or has been changed since, and would be "
                    "overwritten. Move it, or choose another --out."
                )
            for name in old - new:
                (out / name).unlink()
            for name in new:
                Path(staged, name).replace(out / name)
    except OSError as error:
        raise BadInput(f"Cannot write to --out {out}: {error.strerror}. Choose another folder.") from error


def _entry(path: Path) -> str:
    return f"{path.name}:{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"
