"""Starts the listener that a launch names, in each of the script's processes that imports torch.

Python runs `on_start` before the script, through a `sitecustomize` on its path. Many such processes never
train, so this imports little until torch has been imported.
"""

import json
import os
import sys
from pkgutil import resolve_name
from typing import Any

from bench import simulator
from bench.probe.sandbox import in_script
from bench.system.patching import once_imported

# Every process of a launch inherits it, and is known by it. It holds a JSON object with the `mailbox`, and
# with the `listener` as "module:function". That function gets the whole object.
SPEC_VARIABLE = "LOCKSTEP_PROBE"


def on_start() -> None:
    simulator.on_start()  # its hook on torch must come before the listener's
    if SPEC_VARIABLE in os.environ:
        settings = json.loads(os.environ[SPEC_VARIABLE])
        in_script.install(settings["mailbox"])
        once_imported("torch", lambda _: _start_listener(settings))


def _start_listener(settings: dict[str, Any]) -> None:
    # The script's folder comes first on the path, and may have a module with the name of one that we need.
    path = sys.path[:]
    del sys.path[0]
    try:
        install = resolve_name(settings["listener"])
    finally:
        sys.path[:] = path
    install(settings)
