"""Applies our patches to a library's source."""

import re
from pathlib import Path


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
