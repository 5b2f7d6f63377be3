"""The folder for what is built or downloaded once and shared by all runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from bench.errors import BadInput


def cache_dir() -> Path:
    chosen = os.environ.get("LOCKSTEP_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("lockstep")


@contextmanager
def cache_lock(entry: Path, report: Callable[[str], None]) -> Iterator[None]:
    """Hold the right to create `entry`. The kernel releases it if the holder is killed."""
    lock = filelock.FileLock(f"{entry}.lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            report(f"Waiting for another run that is preparing {entry}")
            lock.acquire()
    except OSError as error:
        raise BadInput(
            f"Cannot write to the cache at {entry.parent}: {error.strerror}. "
            "Set LOCKSTEP_CACHE to a folder that you can write to."
        ) from error
    try:
        yield
    finally:
        lock.release()
