"""Python imports this as it starts, in every process of a launched script. It starts the probe there.

A launch line may also call the Python of another environment, of any version, so this file asks little of it.
"""

import importlib
import importlib.util
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

_HERE = Path(__file__).parent
_OLDEST_PYTHON = (3, 11)
_NEEDED = ("wrapt", "msgspec", "psutil", "rich")


def _refuse_to_train(event: str, arguments: "tuple[object, ...]") -> None:
    """Stop at the import of torch, since whatever this process trained would go unseen."""
    if event == "import" and arguments[0] == "torch" and "LOCKSTEP_PROBE" in os.environ:
        mailbox = Path(json.loads(os.environ["LOCKSTEP_PROBE"])["mailbox"])
        partial = mailbox / f".refused.{os.urandom(8).hex()}"
        partial.write_text(
            f"The line runs {sys.executable}, whose environment lacks Lockstep's packages. Install Lockstep "
            f"there, and begin the command with {sys.executable} -m bench."
        )
        partial.rename(mailbox / "refused")
        while True:
            signal.pause()


if sys.version_info >= _OLDEST_PYTHON and all(map(importlib.util.find_spec, _NEEDED)):
    sys.path.insert(0, str(_HERE.parents[3]))
    importlib.import_module("bench.probe.inject").on_start()
    del sys.path[0]
elif hasattr(sys, "addaudithook"):
    sys.addaudithook(_refuse_to_train)

# This file hides any of the user's own.
sys.path[:] = [entry for entry in sys.path if entry != str(_HERE)]
_self = sys.modules.pop(__name__)
with suppress(ModuleNotFoundError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _self)
