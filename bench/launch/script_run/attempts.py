"""Runs a script's supervisors, and again for as long as one of them finds that the script needs it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from bench import records
from bench.errors import BadInput, Inapplicable, RunFailure
from bench.launch.deployment import Deployment
from bench.launch.script.launch import FOR_ITS_FILES, Relaunch
from bench.launch.script_run.supervising import supervise
from bench.launch.spec import ScriptSpec
from bench.launch.supervision import ProcessFailure
from bench.system.console import print_stderr


def train_script(
    spec: ScriptSpec, deployment: Deployment, folder: Path, receive: Callable[[object], None]
) -> None:
    """Train into `folder`. Raise `RunFailure` if the script fails, or `Inapplicable` if it refuses a key."""
    logs = folder / records.LOGS
    while True:
        for log in logs.glob("*.log"):
            log.unlink()
        records.truncate_steps(folder, 0)
        records.append_steps(folder)
        try:
            deployment.run(partial(supervise, spec, deployment, folder), logs, spec.config.timeout, receive)
            return
        except ProcessFailure as failure:
            culprit = failure.culprit
            if not (culprit and culprit.error and culprit.is_worker):  # a server, or a host that is gone
                raise
            if culprit.error_kind == Relaunch.__name__:
                print_stderr(culprit.error.partition(":")[2].strip() or FOR_ITS_FILES)
                continue
            if culprit.error_kind == BadInput.__name__:
                raise Inapplicable(culprit.error) from None
            with suppress(OSError):  # it has the script's traceback
                print_stderr((logs / f"{culprit.name}.log").read_text("utf-8", "replace").rstrip())
            raise RunFailure(culprit.error) from None
