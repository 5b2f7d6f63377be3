"""Finds the runs, checks, studies and predictions under some folders, and in the archives there.

A record may have been edited or cut short. One that cannot be read is named, and the others go on.
"""

import csv
import os
import tarfile
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from lzma import LZMAError
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import records
from bench.config.fields import validate_types
from bench.errors import BadInput, format_error
from bench.records.credentials import MASK
from bench.records.files import has_column, text_of
from bench.records.formats import read_claims, stored_secrets
from bench.records.predictions import Measurement, PredictedRow, read_measurements, read_predictions
from bench.records.privacy import mask_secrets
from bench.records.schema import Claims
from bench.report.checks import Check
from bench.report.folder import own_files
from bench.report.runs import Repeats, Run, group_by
from bench.report.table import Table, from_csv

ARCHIVE = "records.tar.xz"
FIGURES = "figures.csv"  # a study's own table, for one that measures something other than runs
_MOST_BYTES_UNPACKED = 2**31
_OUR_TABLES = (records.STEPS, records.SAMPLES, records.SWEEP_TABLE)
_A_NETWORK_TEST = "It is a test of a network, which has its own plot. predict takes it as measured=FOLDER."
_FIX = "Give the folder of a run, a sweep or a check, or one above it."


@dataclass(frozen=True)
class FinishedStudy:
    """What a study has left in its folder, beside its records."""

    name: str
    shown_as: Path
    claims: Claims
    plot: Path | None
    figures: Table | None


@dataclass
class Collection:
    """All that was found. Folders are shown without the path to the root, which may name a user."""

    runs: list[Run] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    names: dict[Path, str] = field(default_factory=dict)  # how each record's folder is shown
    studies: list[FinishedStudy] = field(default_factory=list)
    predictions: dict[str, list[PredictedRow]] = field(default_factory=dict)  # by the file's name
    measurements: list[Measurement] = field(default_factory=list)  # from CSV files, as `predict` takes them
    unreadable: dict[str, str] = field(default_factory=dict)  # the reason, by the folder's name
    left_out: list[str] = field(default_factory=list)  # a sentence for each folder
    copies: int = 0  # of other records, which would count as launches of their own

    def study_of(self, item: Run | Check) -> str:
        """Return the name of its study, or "". A check belongs to the study in the folder above it."""
        if isinstance(item, Run):
            return item.study
        above = Path(self.names[item.folder]).parent
        return next((study.name for study in self.studies if study.shown_as == above), "")

    def lacks_steps(self, run: Run, error: Exception) -> None:
        self.unreadable[self.names[run.folder]] = f"{describe_steps_error(error)}. Its record is used."

    @contextmanager
    def naming_damage(self, folder: Path, name: Path, complaint: str) -> Iterator[None]:
        """List `name` as unreadable if the block cannot read its files in `folder`, and go on."""
        try:
            yield
        except (BadInput, csv.Error, *records.READ_ERRORS) as error:
            why = str(error) if isinstance(error, BadInput) else f"{complaint}: {format_error(error)}"
            self.unreadable[mask_secrets(str(name))] = why.replace(f"{folder}/", "").rstrip(".") + "."


@contextmanager
def collect_runs(roots: Sequence[Path]) -> Iterator[Collection]:
    """Yield what the folders hold. Archives of records stay unpacked until the context ends."""
    found, seen = Collection(), set[Path]()
    with TemporaryDirectory(prefix="lockstep-") as scratch:
        for root in roots:
            if not root.exists():
                raise BadInput(f"There is no folder {root}. {_FIX}")
            root = root.parent if root.is_file() else root
            _walk(root, Path(root.resolve().name), found, seen, Path(scratch))
        found.runs = [same[0] for same in group_by(found.runs, _launch_key)]
        found.checks = [same[0] for same in group_by(found.checks, lambda check: repr(check.record))]
        found.copies = len(found.names) - len(found.runs) - len(found.checks)
        if not (found.names or found.predictions or any(study.figures for study in found.studies)):
            reasons = [f"{name}: {why}" for name, why in found.unreadable.items()] or found.left_out or [_FIX]
            where = ", ".join(map(str, roots))
            raise BadInput(f"No record could be read under {where}. {' '.join(reasons[:3])}")
        yield found


def describe_steps_error(error: Exception) -> str:
    return f"{records.STEPS} cannot be read: {getattr(error, 'strerror', None) or format_error(error)}"


def unpacked(archive: Path, folder: Path) -> Path:
    """Unpack an archive's plain files into a folder, and return that."""
    try:
        with tarfile.open(archive) as tar:
            members = [member for member in tar if member.isfile()]
            if sum(member.size for member in members) > _MOST_BYTES_UNPACKED:
                raise ValueError(f"it holds more than {_MOST_BYTES_UNPACKED >> 30} GiB")
            tar.extractall(folder, members, filter="data")
    except (tarfile.TarError, LZMAError, EOFError, ValueError) as error:
        raise BadInput(f"{archive} cannot be unpacked: {error}") from error
    return folder


def _launch_key(run: Run) -> Hashable:
    """Return a key that only copies share, since no two launches take the same seconds to the last bit."""
    record = run.record
    if not record.training_seconds:
        return run.folder
    times = record.started, record.training_seconds, record.step_seconds, record.samples_per_second
    return repr([run.key_without(), *times, record.status, record.verdict])


def _walk(root: Path, shown_as: Path, found: Collection, seen: set[Path], scratch: Path) -> None:
    """Read every folder under `root` that is not yet `seen`, since links may lead to one twice."""

    def on_error(error: OSError) -> None:
        found.unreadable[str(shown_as / Path(error.filename).relative_to(root))] = f"{error.strerror}."

    for path, below, files in os.walk(root, onerror=on_error, followlinks=True):
        folder = Path(path)
        name, real = shown_as / folder.relative_to(root), folder.resolve()
        if real in seen:
            below.clear()
            continue
        seen.add(real)
        below[:] = sorted(one for one in below if not one.startswith((".", "__")) and one != records.LOGS)
        for file in sorted(set(files) - own_files(folder)):  # An earlier report's tables are no inputs.
            if file.lower().endswith(".csv") and file not in _OUR_TABLES:
                with found.naming_damage(folder, name / file, f"{file} cannot be read"):
                    _read_csv(folder / file, str(name / file), found)
        if records.CLAIMS in files:
            with found.naming_damage(folder, name, "The study's claims, figures or plot cannot be read"):
                found.studies.append(_read_study(folder, name))
        with found.naming_damage(folder, name, f"{records.RECORD} is not a whole run record"):
            if records.RECORD in files or records.STEPS in files:
                _read_record(folder, name, found)
            elif records.NETWORK in files:
                found.left_out.append(f"{name} is left out. {_A_NETWORK_TEST}")
            if ARCHIVE in files:
                _walk(unpacked(folder / ARCHIVE, scratch / str(len(seen))), name, found, seen, scratch)


def _read_record(folder: Path, name: Path, found: Collection) -> None:
    record = records.read_record(folder)
    if record.script:
        found.checks.append(Check(folder, record))
    else:
        found.runs.append(_validated(Run(folder, record)))
    found.names[folder] = str(name)
    # An earlier version named a sweep's folders after its overrides, with any secrets in them.
    if MASK in repr([record.config, record.script and record.script.command]):
        secrets = stored_secrets(folder)
        found.names[folder] = "/".join(mask_secrets(part, secrets) for part in name.parts)


def _validated(run: Run) -> Run:
    """Touch all that a table needs of the run, so that a damaged record raises here and not there."""
    validate_types(run.record.config)
    repeats, facts = Repeats([run]), run.record.environment
    _ = run.key_without(), run.hosts, repeats.caveat, repeats.phases, run.command, run.config.samples_per_step
    _ = run["script"] or int(facts["data"]["train"])
    _ = "".join([*run.record.notes, *facts["gpus"], *facts["settings"].values()])
    if bool(run.record.step_seconds) != bool(run.record.samples_per_second):
        raise ValueError("it has only one of step_seconds and samples_per_second")
    return run


def _read_study(folder: Path, name: Path) -> FinishedStudy:
    from PIL import Image

    claims = read_claims(folder)
    plot = next((path for path in folder.glob("*.png") if path.stem == claims.study), None)
    if plot:
        with Image.open(plot) as image:
            image.load()  # raises here what the page would stumble over
    figures = from_csv(text_of(folder / FIGURES, FIGURES)) if (folder / FIGURES).exists() else None
    return FinishedStudy(claims.study, name, claims, plot, figures)


def _read_csv(path: Path, name: str, found: Collection) -> None:
    """Read a file of predictions or of measured steps. Any other CSV file is none of a report's business."""
    try:
        text = text_of(path, path.name)
    except BadInput:
        return
    if has_column(text, "step_ms_low"):
        found.predictions[name] = read_predictions(text, path.name)
    elif all(has_column(text, column) for column in ("nodes", "batch_size", "step_ms")):
        found.measurements += read_measurements(text, path.name)
