"""What a check starts in each of the script's processes: a `Recorder` or a `Twin`, and the stand-ins."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import msgspec
import torch

from bench.probe import frameworks
from bench.probe.endings import Endings
from bench.probe.frames import caller, is_script
from bench.probe.mailbox import QUIT
from bench.probe.stand_ins import ON_CPU, STAND_IN, process_group
from bench.probe.stand_ins.cuda import StandIn
from bench.probe.stand_ins.float32 import Float32
from bench.system.patching import around, change_arguments
from bench.verify.twin.protocol import ProbeSpec, Side
from bench.verify.twin.recorder import Recorder
from bench.verify.twin.twin import Twin
from bench.verify.twin.updates import UpdateListener

_EAGER = "torch.compile ran as eager code on both sides, so the compiler's own output was not checked."


def install(settings: dict[str, Any]) -> None:
    """Start listening, given the launch's `ProbeSpec` as plain data."""
    spec = msgspec.convert(settings, ProbeSpec)
    listener = Recorder(spec) if spec.side == Side.RANKS else Twin(spec)
    stand_ins: list[StandIn | Float32] = []
    if spec.gpus < spec.gpus_seen:
        stand_ins.append(StandIn(spec.gpus, spec.gpus_seen, listener.notes))
    if spec.strategy.in_float32:
        stand_ins.append(Float32())
    listener.install(stand_ins)
    for stand_in in stand_ins:
        stand_in.install()
    _meet_in_private(listener)
    _adapt_frameworks(listener)
    around(torch, "compile")(partial(_compile_eagerly, listener))
    # As with TF32 on a GPU, a lower setting lets some CPUs round float32's products to fewer bits.
    change_arguments(torch, "set_float32_matmul_precision", precision=lambda _: "highest")
    Endings(partial(_end, listener)).install()


def _meet_in_private(listener: UpdateListener) -> None:
    spec = listener.spec

    def on_spawning() -> None:
        if not spec.strategy.spawns:
            listener.relaunch(spawns=True)

    def joining(rank: int, world_size: int) -> AbstractContextManager[None]:
        listener.on_process_group(rank, world_size)
        return listener.inside("init_process_group")

    store = listener.mailbox.folder / f"store.{spec.side}"
    process_group.install(store, spec.launcher, spec.side != Side.RANKS, on_spawning, joining)


def _adapt_frameworks(listener: UpdateListener) -> None:
    spec = listener.spec

    def on_cpu() -> None:
        listener.notes[f"{STAND_IN} device"] = ON_CPU

    def refuse(strategy: str) -> None:
        # Much that is right under DDP is wrong when the model is sharded, so a verdict on that would mislead.
        if spec.side == Side.RANKS:
            remedy = "" if spec.gpus else " Check it on a machine with a GPU for each rank."
            listener.give_up(f"it asks for {strategy}.{remedy}")

    frameworks.FrameworkAdapters(spec.ranks, spec.gpus > 0, on_cpu, refuse).install()
    frameworks.validate_when_cut_short(lambda: listener.step >= spec.steps)


def _compile_eagerly(
    listener: UpdateListener, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    torch.compiler.set_stance("force_eager")  # the calls in compiled code would not be heard
    compiled = original(*args, **kwargs)
    if is_script(caller().f_code.co_filename) or isinstance(compiled, torch.nn.Module):
        listener.notes[f"{STAND_IN} compiler"] = _EAGER
    return compiled


def _end(listener: UpdateListener, how_it_quit: str | None) -> None:
    if how_it_quit and not listener.has_ended:
        listener.mailbox.post(f"{QUIT}.{listener.name}", how_it_quit)
    listener.end()
