"""Takes the folder of a run, a check or a sweep, and sees that its record is closed whatever happens.

A folder is never overwritten. Whoever writes into one holds a lock on one of its files, which the kernel
releases if the launcher is killed.
"""

import fcntl
import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from bench import records
from bench.errors import DISK_FULL, BadInput, RunFailure, format_error
from bench.records import Record, Status
from bench.records.privacy import anonymize
from bench.system.signals import stop_signals_deferred

_RUN_FILES = (
    *(records.RECORD, records.STEPS, records.LOGS, records.PLOT, records.TRACE, records.TIMELINE),
    *(records.CHECKPOINT, records.MODEL, records.SAMPLES, records.SWEEP, records.SWEEP_TABLE),
    *(records.NETWORK, records.PROFILE, records.SCALING_PLOT, records.NETWORK_PLOT),
)
# A killed launcher's workers hold its lock for a moment longer.
_TRIES = 20
_SECONDS_BETWEEN_TRIES = 0.1
_RESERVED_BYTES = 2**18


def new_folder(out: str | None, kind: str) -> Path:
    """Return the folder that `out` names, or else make a new one under runs/, whose name ends in `kind`."""
    if out:
        return Path(out).expanduser()
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}-{kind}"
    folder, numbers = Path(stem), itertools.count(2)
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            folder = Path(f"{stem}-{next(numbers)}")
        except OSError as error:
            raise BadInput(f"Cannot write to {folder}: {error.strerror}. Give out=FOLDER.") from error


def refuse_if_taken(folder: Path) -> None:
    """Raise `BadInput` if `folder` holds a run, or cannot be a folder at all."""
    if _is_taken(folder):
        raise _taken(folder)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise BadInput(f"out={folder} cannot be a folder, because {existing} is a file. Choose another out.")


@contextmanager
def locked_folder(folder: Path, marker: str, resume: bool) -> Iterator[None]:
    """Take `folder` by creating and locking `marker`. With `resume` it may hold a run, but not a live one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / marker).open("a")
    except OSError as error:
        raise BadInput(f"Cannot write to out={folder}: {error.strerror}. Choose another out.") from error
    with file:
        for _ in range(_TRIES):
            try:  # not with filelock, whose older releases empty the file that they lock
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(_SECONDS_BETWEEN_TRIES)
            except OSError:  # a file system without locks
                break
        else:
            if resume:
                raise BadInput(f"resume={folder} is still running. Wait for it, or stop it first.")
            raise _taken(folder)
        if not resume and _is_taken(folder):
            raise _taken(folder)
        try:
            yield
        except OSError as error:
            if error.errno in DISK_FULL:  # a write that fails names no file
                error.filename = error.filename or folder
            raise


def attempt(folder: Path, opening: Record, work: Callable[[], None]) -> tuple[Status, str | None]:
    """Write the opening record and do the work. Return its status and any error, in place of raising them.

    Room on the disk is reserved first and freed last, so that a record that says `running` can be closed
    even if the disk has filled.
    """
    reserve = folder / ".reserve"
    try:
        try:
            reserve.write_bytes(bytes(_RESERVED_BYTES))
            with stop_signals_deferred():
                records.write_record(folder, opening)
            work()
        finally:
            with suppress(OSError):
                reserve.unlink()
    except KeyboardInterrupt:
        return Status.INTERRUPTED, None
    except BadInput:
        if opening.script or opening.config.get("script"):  # which shows what it refuses only as it runs
            _remove_record(folder)
        raise
    except (RunFailure, OSError) as failure:
        return Status.FAILED, anonymize(format_error(failure))
    return Status.OK, None


def _remove_record(folder: Path) -> None:
    for name in (records.RECORD, records.STEPS, records.TIMELINE):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / records.LOGS, ignore_errors=True)
    with suppress(OSError):  # it has files of the user's own
        folder.rmdir()


def _is_taken(folder: Path) -> bool:
    # An empty file is all that a launcher leaves if it is killed before its first record.
    paths = map(folder.joinpath, _RUN_FILES)
    return any(path.is_dir() or (path.exists() and path.stat().st_size) for path in paths)


def _taken(folder: Path) -> BadInput:
    is_training = any((folder / name).exists() for name in (records.STEPS, records.RECORD, records.SWEEP))
    hint = f" Training can be continued with resume={folder}" if is_training else ""
    return BadInput(
        f"out={folder} already holds a run, and runs are never overwritten. Choose another folder, or omit "
        f"out= to get a new one under runs/.{hint}"
    )
