"""A kit's archive in results/, and its own page there. Its sweeps and studies get pages as any others do."""

import re
import shutil
import sys
import tarfile

import pandas as pd

from bench.report.formats import markdown
from bench.studies.outcome import Claim
from benchmarks.kit import costs

CASES = "cases.csv"
PASSED = "passed"


def unpack(archive, root):
    """It replaces an earlier kit's results from the same hardware."""
    try:
        with tarfile.open(archive) as tar:
            members = [
                m for m in tar if m.isfile() and re.fullmatch(r"results/\w[\w.-]*-kit/(\w+/)?[\w.]+", m.name)
            ]
            folders = [
                member.name.rpartition("/")[0] for member in members if member.name.endswith(f"/{CASES}")
            ]
            if len(folders) != 1:
                raise ValueError(f"it has no {CASES}")
            shutil.rmtree(root / folders[0], ignore_errors=True)
            tar.extractall(root, members, filter="data")
    except (OSError, EOFError, ValueError, tarfile.TarError) as error:
        sys.exit(f"error: {archive} is not a whole archive of gpu-kit/run: {error}")


def write_page(folder):
    parts = [
        f"# {folder.name}\n",
        "What [the GPU kit](../../docs/gpus.md#the-kit) ran.",
        "Cases that are not timed may have run side by side.\n",
        markdown(pd.read_csv(folder / CASES)),
    ]
    if (folder / costs.COSTS).exists():
        launches, most = pd.read_csv(folder / costs.COSTS), costs.MOST_FOR_CHECKS
        table, checks = costs.table(launches)
        parts += [markdown(table), f"The median of {costs.ROUNDS} launches in turns, with their range.\n"]
        if (launches["device"] == "cuda").all():
            claim = Claim(f"the checks of every step cost at most {most - 1:.0%}", checks <= most)
            parts.append(f"- {claim}\n")
    (folder / "README.md").write_text("\n".join(parts), "utf-8")
