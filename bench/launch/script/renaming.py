"""Lets a script rename in the view of the files what it could rename outside it."""

import errno
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from bench.system.patching import around


def allow_renaming() -> None:
    """An overlay refuses to rename a real folder, or to move anything to another overlay. So copy it."""

    def rename(original: Callable[..., None], src: str, dst: str, **options: int) -> None:
        try:
            original(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options:
                raise
            source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
            if source.is_dir() and not source.is_symlink():
                shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(source)
            else:
                target.unlink(missing_ok=True)
                shutil.copy2(source, target, follow_symlinks=False)
                source.unlink()

    for name in ("rename", "replace"):
        around(os, name)(rename)
