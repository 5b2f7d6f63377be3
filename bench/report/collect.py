"""Find the records under some folders. One that cannot be read is named, and the others go on."""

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
from bench.records.claims import Claims, read_claims
from bench.records.credentials import MASK
from bench.records.csv_files import has_column, text_of
from bench.records.predictions import Measurement, PredictedRow, read_measurements, read_predictions
from bench.records.privacy import mask_secrets
from bench.records.run_file import stored_secrets
from bench.report.checks import Check
from bench.report.runs import Repeats, Run, group_by

ARCHIVE = "records.tar.xz"
_MOST_BYTES_UNPACKED = 2**31
_OURS = (records.STEPS, records.SAMPLES, records.SWEEP_TABLE)
_A_NETWORK_TEST = "It is a test of a network, which has its own plot. predict takes it as measured=FOLDER."
_FIX = "Give the folder of a run, a sweep or a check, or one above it."


@dataclass(frozen=True)
class FinishedStudy:
    folder: Path
    shown_as: Path
    claims: Claims

    @property
    def name(self) -> str:
        return self.claims.study

    @property
    def plot(self) -> Path | None:
        return next((path for path in self.folder.glob("*.png") if path.stem == self.name), None)


@dataclass
class Collection:
    runs: list[Run] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    # By folder, as it is to be shown: without the path to it, which may name a user.
    names: dict[Path, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    predictions: dict[str, list[PredictedRow]] = field(default_factory=dict)  # by the file's name
    measurements: list[Measurement] = field(default_factory=list)  # from CSV files, as `predict` takes them
    copies: int = 0  # of other records, which would count as launches of their own
    studies: list[FinishedStudy] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # a sentence for each folder

    def study_of(self, item: Run | Check) -> str:
        if isinstance(item, Run):
            return item.study
        above = Path(self.names[item.folder]).parent
        return next((study.name for study in self.studies if study.shown_as == above), "")

    def lacks_steps(self, run: Run, error: Exception) -> None:
        self.unreadable[self.names[run.folder]] = f"{describe_steps_error(error)}. Its record is used."


@contextmanager
def collect_runs(roots: Sequence[Path]) -> Iterator[Collection]:
    """Archives of records are unpacked for as long as this lasts."""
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
        if not (found.names or found.predictions):
            why = " ".join(f"{name}: {why}" for name, why in list(found.unreadable.items())[:3])
            why = why or " ".join(found.left_out[:3])
            raise BadInput(f"No record could be read under {', '.join(map(str, roots))}. {why or _FIX}")
        yield found


def describe_steps_error(error: Exception) -> str:
    return f"{records.STEPS} cannot be read: {getattr(error, 'strerror', None) or format_error(error)}"


def _launch_key(run: Run) -> Hashable:
    """No two launches take the same seconds to the last bit. One that was not timed stands for itself."""
    record = run.record
    if not record.training_seconds:
        return run.folder
    times = record.started, record.training_seconds, record.step_seconds, record.samples_per_second
    return repr([run.key_without(), *times, record.status, record.verdict])


def _walk(root: Path, prefix: Path, found: Collection, seen: set[Path], scratch: Path) -> None:
    def on_error(error: OSError) -> None:
        found.unreadable[str(prefix / Path(error.filename).relative_to(root))] = f"{error.strerror}."

    for path, folders, files in os.walk(root, onerror=on_error, followlinks=True):
        folder = Path(path)
        if (real := folder.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(
            name for name in folders if not name.startswith((".", "__")) and name != records.LOGS
        )
        name = prefix / folder.relative_to(root)
        for file in sorted(file for file in files if file.lower().endswith(".csv") and file not in _OURS):
            _read_csv(folder / file, str(name / file), found)
        if records.CLAIMS in files:
            _read_claims(folder, name, found)
        try:
            if records.RECORD in files or records.STEPS in files:
                if (record := records.read_record(folder)).script:
                    found.checks.append(Check(folder, record))
                else:
                    found.runs.append(_validated(Run(folder, record)))
                found.names[folder] = _shown(name, folder, record)
            elif records.NETWORK in files:
                found.left_out.append(f"{name} is left out. {_A_NETWORK_TEST}")
            if ARCHIVE in files:
                _walk(unpacked(folder / ARCHIVE, scratch / str(len(seen))), name, found, seen, scratch)
        except BadInput as error:
            found.unreadable[mask_secrets(str(name))] = str(error).replace(f"{folder}/", "").rstrip(".") + "."
        except records.READ_ERRORS as error:
            found.unreadable[mask_secrets(str(name))] = (
                f"{records.RECORD} is not a whole run record: {format_error(error)}."
            )


def _shown(name: Path, folder: Path, record: records.Record) -> str:
    """An earlier version named a sweep's folders after its overrides, with any secrets in them."""
    if MASK not in repr([record.config, record.script and record.script.command]):
        return str(name)
    also = stored_secrets(folder)
    return "/".join(mask_secrets(part, also) for part in name.parts)


def _read_claims(folder: Path, name: Path, found: Collection) -> None:
    from PIL import Image

    try:
        study = FinishedStudy(folder, name, read_claims(folder))
        if plot := study.plot:
            with Image.open(plot) as image:
                image.load()  # raises here what the page would stumble over
        found.studies.append(study)
    except (BadInput, *records.READ_ERRORS) as error:
        why = format_error(error).replace(f"{folder}/", "")
        found.unreadable[str(name)] = f"The study's {records.CLAIMS} or plot cannot be read: {why}"


def _read_csv(path: Path, name: str, found: Collection) -> None:
    """Any other CSV file is none of a report's business."""
    try:
        text = text_of(path, path.name)
    except BadInput:
        return
    try:
        if has_column(text, "step_ms_low"):
            found.predictions[name] = read_predictions(text, path.name)
        elif all(has_column(text, column) for column in ("nodes", "batch_size", "step_ms")):
            found.measurements += read_measurements(text, path.name)
    except BadInput as error:
        found.unreadable[name] = str(error)


def _validated(run: Run) -> Run:
    """Raises here whatever a table would stumble over later."""
    validate_types(run.record.config)
    repeats, facts = Repeats([run]), run.record.environment
    _ = run.key_without(), run.hosts, repeats.caveat, repeats.phases, run.command
    _ = (
        run.config.samples_per_step,
        int(facts["data"]["train"]),
        "".join([*run.record.notes, *facts["gpus"], *facts["settings"].values()]),
    )
    if bool(run.record.step_seconds) != bool(run.record.samples_per_second):
        raise ValueError("it has only one of step_seconds and samples_per_second")
    return run


def unpacked(archive: Path, folder: Path) -> Path:
    try:
        with tarfile.open(archive) as tar:
            members = [member for member in tar if member.isfile()]
            if sum(member.size for member in members) > _MOST_BYTES_UNPACKED:
                raise ValueError(f"it holds more than {_MOST_BYTES_UNPACKED >> 30} GiB")
            tar.extractall(folder, members, filter="data")
    except (tarfile.TarError, LZMAError, EOFError, ValueError) as error:
        raise BadInput(f"{archive} cannot be unpacked: {error}") from error
    return folder
