"""Puts the probe into a script's process once that has imported torch. Until then it imports little."""

import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from bench.launch.script.attempts import note_attempts
from bench.launch.script.renaming import allow_renaming
from bench.system.patching import around

# Every process of a launch inherits it, and is known by it.
SPEC_VARIABLE = "LOCKSTEP_PROBE"


def on_start() -> None:
    if SPEC_VARIABLE in os.environ:
        note_attempts(json.loads(os.environ[SPEC_VARIABLE])["mailbox"])
        allow_renaming()
        register_post_import_hook(_install, "torch")


def _install(torch: ModuleType) -> None:
    # The script's folder comes first on the path, and may have a module with the name of one that we need.
    path, sys.path[:] = sys.path[:], sys.path[1:]
    try:
        import msgspec

        from bench.launch.script import frameworks, process_group
        from bench.launch.script.endings import Endings
        from bench.launch.script.float32 import Float32
        from bench.launch.script.stand_in import StandIn
        from bench.verify.twin.messages import ProbeSpec, Side
        from bench.verify.twin.recorder import Recorder
        from bench.verify.twin.twin import Twin
    finally:
        sys.path[:] = path

    spec = msgspec.convert(json.loads(os.environ[SPEC_VARIABLE]), ProbeSpec)
    probe = Recorder(spec) if spec.side == Side.RANKS else Twin(spec)
    stand_in = StandIn(spec, probe.notes) if spec.gpus < spec.gpus_seen else None
    float32 = Float32() if spec.strategy.in_float32 else None
    modes = [mode for mode in (stand_in, float32) if mode]
    probe.install(modes)
    for mode in modes:
        mode.install()
    process_group.install(probe)
    frameworks.install(probe)
    Endings(probe).install()

    @around(torch, "save")
    def _(original: Callable[..., None], obj: object, f: Any, *arguments: Any, **named: Any) -> None:
        sys.audit("torch.save", f)
        original(obj, f, *arguments, **named)
