"""Pack a study's folder for publication. Paths are left out, secrets are masked, and times are rounded."""

import io
import re
import shutil
import tarfile
from pathlib import Path

from bench import records
from bench.launch.placement import this_machine
from bench.records.benchmark import BENCHMARK
from bench.records.formats import format_of
from bench.records.privacy import hide_arguments, in_a_name, mask_secrets, without_secrets
from bench.report.collect import ARCHIVE
from bench.system.scratch import scratch_folder

# These say how a study was started: the overrides of `make results`, or the whole command of a kit's case.
OVERRIDES, COMMAND = "overrides.txt", "command.txt"
_TIMES = ["seconds", *records.PHASES, "least_compute", "cpu_wait"]
_LONG_STEP = 5e-3  # from here on, rounding to 10 microseconds is off by at most a thousandth of a step
_PATHS = ("out", "data_dir", "clones", "resume", "replay")


def named_after_its_hardware() -> str:
    """Return this machine's folder in results/, such as `8x-NVIDIA-A100-SXM4-80GB`."""
    machine = this_machine()
    if machine.gpus:
        name = f"{len(machine.gpus)}x {machine.gpus[0].name}"
    else:
        name = f"{len(machine.cores)} cores {machine.cpu}"
    return "-".join(re.findall(r"[A-Za-z0-9.]+", re.sub(r"\(.*?\)", "", name)))


def pack(sweep: Path, target: Path, with_timelines: bool = False) -> None:
    """Write all that the tables need of the folder `sweep` to the archive in the folder `target`."""
    target.mkdir(parents=True, exist_ok=True)
    # An earlier version's records may hold secrets, which their logs and their folders' names then echo.
    stored = (*sweep.rglob(records.RECORD), *sweep.rglob(records.SWEEP))
    hide_arguments([records.read_json(path) for path in stored])
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:xz") as tar:
        # Like files compress best side by side.
        for path in sorted(sweep.rglob("*.*"), key=lambda path: (path.name, path)):
            kept = _as_published(path, with_timelines)
            if kept is not None:
                member = tarfile.TarInfo("/".join(map(_masked_name, path.relative_to(sweep).parts)))
                member.size = len(kept)
                tar.addfile(member, io.BytesIO(kept))
    records.write_atomically(target / ARCHIVE, content.getvalue())


def migrate_benchmarks(results: Path) -> None:
    """Give each MACHINE/benchmarks/NAME.json of release 9c6d46b an archive of its own, bytes unchanged."""
    for folder in results.glob("*/benchmarks"):
        for path in folder.glob("*.json"):
            if (folder.parent / path.stem / ARCHIVE).exists():  # It has been measured again since.
                continue
            with scratch_folder() as scratch:
                shutil.copy(path, scratch / BENCHMARK)
                pack(scratch, folder.parent / path.stem)
            path.unlink()


def _as_published(path: Path, with_timelines: bool) -> bytes | None:
    """Return a file's content in the archive, or None if it is left out."""
    if path.name in (records.RECORD, records.SWEEP):
        fields = records.read_json(path)
        for run in fields.get("runs", [fields]):
            run["config"] |= {key: None for key in _PATHS if key in run["config"]}
            if "backend" in run["config"]:  # a check has none
                run["config"]["backend"]["archive"] = None
        return records.as_json(without_secrets(fields), format_of(path))
    if path.name == records.STEPS:
        steps = records.read_steps(path.parent)
        digits = 5 if steps["seconds"].median() >= _LONG_STEP else 6
        return steps.round(dict.fromkeys(_TIMES, digits)).to_csv(index=False).encode()
    if path.match(f"{records.LOGS}/rank*.log") and not records.read_record(path.parent.parent).script:
        return b"".join(line for line in _masked(path).splitlines(keepends=True) if b"/" not in line)
    if path.name == records.TIMELINE and (with_timelines or records.read_record(path.parent).config["paced"]):
        return path.read_bytes()
    if path.name in (OVERRIDES, COMMAND):
        return _masked(path)
    return path.read_bytes() if path.name in (records.SAMPLES, BENCHMARK) else None


def _masked(path: Path) -> bytes:
    return mask_secrets(path.read_bytes().decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _masked_name(name: str) -> str:
    masked = mask_secrets(name)
    return name if masked == name else in_a_name(masked)
