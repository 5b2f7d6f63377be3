"""A kit's archive in results/, and its own page there. Its sweeps and studies get pages as any others do."""

import re
import shutil
import sys
import tarfile

import pandas as pd

from bench.errors import plural
from bench.records.claims import Claim
from bench.report.formats import to_markdown
from bench.report.table import Table
from benchmarks.kit import costs
from benchmarks.kit.cases import cases

CASES = "cases.csv"
PASSED, NOT_STARTED = "passed", "not started"


def unpack(archive, root):
    """Each case that it started replaces that of an earlier archive from the same hardware."""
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
            folder, new = root / folders[0], pd.read_csv(tar.extractfile(f"{folders[0]}/{CASES}"))
            old = pd.read_csv(folder / CASES) if (folder / CASES).exists() else new[:0]
            started = ~new["outcome"].str.startswith(NOT_STARTED)
            for path in folder.glob("*"):  # a case's records or its table
                if path.stem in set(new["case"][started]):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            tar.extractall(root, members, filter="data")
            merged = pd.concat([old, new[started | ~new["case"].isin(old["case"])]])
            merged.groupby("case", sort=False).last().to_csv(folder / CASES)
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError) as error:
        sys.exit(f"error: {archive} is not a whole archive of gpu-kit/run: {error}")


def shared_the_machine(folder):
    untimed = [case.name for case in cases(on_gpu=True, lanes=1) if not case.is_timed]
    return (folder.parent / CASES).exists() and folder.name in untimed


def write_page(folder):
    parts = [
        f"# {folder.name}\n",
        "What [the GPU kit](../../docs/gpus.md#the-kit) ran.\n",
        to_markdown(Table(pd.read_csv(folder / CASES).to_dict("records"))),
    ]
    if (folder / costs.COSTS).exists():
        launches, most = pd.read_csv(folder / costs.COSTS), costs.MOST_FOR_CHECKS
        table, checks = costs.table(launches)
        rounds = launches["round"].nunique()
        parts.append(to_markdown(table))
        parts.append(f"The median and the range of {plural(rounds, 'round')} of launches in turns.\n")
        if (launches["device"] == "cuda").all():
            claim = Claim(f"the checks of every step cost at most {most - 1:.0%}", checks <= most)
            parts.append(f"- {claim}\n")
    (folder / "README.md").write_text("\n".join(parts), "utf-8")
