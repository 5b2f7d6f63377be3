"""Python imports this as it starts, in each process under `python -m bench.simulator`."""

import importlib
import sys
from contextlib import suppress
from pathlib import Path

_HERE = Path(__file__).parent

sys.path.insert(0, str(_HERE.parents[2]))
importlib.import_module("bench.simulator").on_start()
del sys.path[0]

# This file hides any other of its name, which must still run.
sys.path[:] = [entry for entry in sys.path if entry != str(_HERE)]
_self = sys.modules.pop(__name__)
with suppress(ModuleNotFoundError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _self)
