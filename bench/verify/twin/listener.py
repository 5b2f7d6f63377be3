"""What a check starts in each of the script's processes: a `Recorder` or a `Twin`, and the stand-ins."""

from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.distributed import FileStore

from bench import simulator
from bench.probe.endings import Endings
from bench.probe.frames import caller, is_script
from bench.probe.frameworks import FrameworkAdapters, patch_once_imported
from bench.probe.hooks import BackwardPass, Hook, Listener, listening
from bench.probe.libraries import LibraryAdapters
from bench.probe.parallelized import BYTEPS_BUILDER
from bench.probe.stand_ins import ON_CPU, STAND_IN, norms, process_group
from bench.probe.stand_ins.cuda import StandIn
from bench.probe.stand_ins.float32 import Float32
from bench.system.patching import around, change_arguments
from bench.verify.twin.operations import Operations
from bench.verify.twin.protocol import ListenerSpec, Side
from bench.verify.twin.recorder import Recorder
from bench.verify.twin.twin import Twin

_EAGER = "torch.compile ran as eager code on both sides, so the compiler's own output was not checked."


class _SimulatorNotes(Listener):
    """Adds to `notes` what the simulated GPUs have so far run in place of the script's own choice."""

    def __init__(self, notes: dict[str, str]) -> None:
        self._notes = notes

    def after_backward(self, backward: BackwardPass) -> None:
        self._notes.update({f"{STAND_IN} {sentence}": sentence for sentence in sorted(simulator.replaced)})


def install(settings: dict[str, Any]) -> None:
    """Listen for the rest of the process's life, given the launch's `ListenerSpec` as plain data."""
    spec = msgspec.convert(settings, ListenerSpec)
    listener = Recorder(spec) if spec.side == Side.RANKS else Twin(spec)
    stand_ins: list[StandIn | Float32] = []
    if spec.gpus < spec.gpus_seen:
        stand_ins.append(StandIn(spec.gpus, spec.gpus_seen, listener.notes))
    if spec.strategy.in_float32:
        stand_ins.append(Float32())
    listener.modes = [*stand_ins, Operations(listener)]
    # A step that is made while the listener is paused only sets an optimizer up.
    around(listener, "follows")(lambda follows, optimizer: listener.is_on and follows(optimizer))
    listening(listener)
    listening(_SimulatorNotes(listener.notes))
    for stand_in in stand_ins:
        stand_in.install()

    def note(text: str) -> None:
        listener.notes[text] = text

    def on_cpu() -> None:
        listener.notes[f"{STAND_IN} device"] = ON_CPU

    def refuse(strategy: str) -> None:
        # Much that is right under DDP is wrong when the model is sharded, so a verdict on that would mislead.
        if spec.side == Side.RANKS:
            remedy = "" if spec.gpus else " Check it with device=simulated, or with a GPU for each rank."
            listener.give_up(f"it asks for {strategy}.{remedy}")

    def build_outside(original: Hook, archive: str | None, build: Any) -> Any:
        # The sandbox has no network to fetch BytePS, and would discard the build.
        if spec.strategy.byteps_archive is None and not build.folder.exists():
            listener.relaunch(byteps_archive=str(Path(archive).expanduser().absolute()) if archive else "")
        return original(archive, build)

    patch_once_imported(BYTEPS_BUILDER, "ensure_built", build_outside)

    @around(torch, "compile")
    def _(original: Hook, *args: Any, **kwargs: Any) -> Any:
        torch.compiler.set_stance("force_eager")  # the calls in compiled code would not be heard
        compiled = original(*args, **kwargs)
        if is_script(caller().f_code.co_filename) or isinstance(compiled, torch.nn.Module):
            listener.notes[f"{STAND_IN} compiler"] = _EAGER
        return compiled

    store = listener.mailbox.folder / f"store.{spec.side}"
    process_group.meet_in(lambda number, ranks: FileStore(f"{store}.{number}", ranks), listener.joining)
    if spec.side != Side.RANKS:
        process_group.spawn_only_one()
    LibraryAdapters(listener.joining, listener.positions.inside, listener.paused, note).install()
    FrameworkAdapters(
        spec.ranks, spec.gpus > 0, on_cpu, refuse, lambda: listener.step >= listener.spec.steps
    ).install()
    # As with TF32 on a GPU, a lower setting lets some CPUs round float32's products to fewer bits.
    change_arguments(torch, "set_float32_matmul_precision", precision=lambda _: "highest")
    norms.install()
    Endings(listener.end).install()
