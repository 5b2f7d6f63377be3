"""Starts Lockstep's part in each Python process of a launch.

In a rank or a companion, that is the listener which the launch names, once torch is imported. In a process
of the user's launch line, it is what stops the line where it would start its ranks.

Python runs `on_start` before the script, through a `sitecustomize` on its path. Many such processes never
train, so this imports little until torch has been imported.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from bench import simulator
from bench.probe import libraries
from bench.probe.lines import launchers, messages
from bench.probe.lines.interception import Interceptor, watch_rank
from bench.probe.lines.messages import LineSpec
from bench.probe.sandbox import in_script
from bench.system.patching import once_imported

# Every process of a launch inherits it, and is known by it. It holds a JSON object with the `mailbox`. In a
# line that also has the `line`, a `LineSpec`. Otherwise it has the `listener` as "module:function", and that
# function gets the whole object.
SPEC_VARIABLE = "LOCKSTEP_PROBE"
_PROVIDER = "bench.parallel.own_scripts:provide"


def on_start() -> None:
    simulator.on_start()  # its hook on torch must come before the listener's
    if SPEC_VARIABLE not in os.environ:
        return
    settings = json.loads(os.environ[SPEC_VARIABLE])
    launchers.import_by_name()
    in_script.install(settings["mailbox"])
    if "line" in settings:
        interceptor = Interceptor(LineSpec.from_json(settings["line"]))
        interceptor.install()
        launchers.LauncherAdapters(interceptor).install()
        libraries.on_required_import(interceptor.report_one_process, launcher="")
        return
    once_imported("torch", lambda _: _resolved(settings["listener"])(settings))
    libraries.on_required_import(partial(_provide, settings), settings["launcher"])
    launchers.report_any(settings["mailbox"])
    if not (settings["spawns"] or settings["is_seated"]):
        watch_rank(settings["mailbox"])


def _provide(settings: dict[str, Any], package: str) -> None:
    """Give the script Horovod or BytePS, or have it built. The sandbox could neither fetch nor keep it."""
    if not _resolved(_PROVIDER)(package, settings["builds"].get(package)):
        messages.post_and_halt(settings["mailbox"], messages.NEEDS_BUILD, package)


def _resolved(name: str) -> Callable[..., Any]:
    # The script's folder comes first on the path, and may have a module with the name of one that we need.
    path = sys.path[:]
    del sys.path[0]
    try:
        function: Callable[..., Any] = resolve_name(name)
    finally:
        sys.path[:] = path
    return function
