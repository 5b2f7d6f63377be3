"""How the processes of a check are told what to be. What they report is in `bench.verify.evidence.twin`."""

from dataclasses import dataclass
from enum import StrEnum

from bench.probe.positions import Position as Position  # moved
from bench.probe.stand_ins import STAND_IN as STAND_IN  # moved
from bench.verify.evidence.twin import LEAST_ORDERED as LEAST_ORDERED  # moved
from bench.verify.evidence.twin import Batch as Batch  # moved
from bench.verify.evidence.twin import Epoch as Epoch  # moved
from bench.verify.evidence.twin import Gradients as Gradients  # moved
from bench.verify.evidence.twin import RankUpdate as RankUpdate  # moved
from bench.verify.evidence.twin import Sketches as Sketches  # moved
from bench.verify.evidence.twin import TensorError as TensorError  # moved
from bench.verify.evidence.twin import TwinUpdate as TwinUpdate  # moved
from bench.verify.evidence.twin import Update as Update  # moved


class Side(StrEnum):
    """The part that a process plays in a check."""

    RANKS = "rank"
    TWIN = "twin"
    # A second twin, whose weights are disturbed a little. How far that moves its gradient gives the bound.
    CONTROL = "control"


@dataclass(frozen=True)
class Strategy:
    """How a script is launched. What it needs shows only once it runs, and it is then launched anew."""

    spawns: bool = False  # it starts its own ranks
    interleaved: bool = False  # its twin makes a backward pass for each of every rank's
    with_control: bool = False
    sees_all_gpus: bool = False  # its twin does, since the script insists on several
    # These two are for a further launch, which looks for what the first could not see. See blind_spots.py.
    in_float32: bool = False  # every shorter type is raised to float32
    unclipped: bool = False  # every loss is scaled down so far that clipping never acts


@dataclass(frozen=True)
class ProbeSpec:
    """What the launcher tells the probe in each process."""

    mailbox: str
    side: Side
    ranks: int  # of this side
    steps: int
    strategy: Strategy
    gpus: int  # that this side really has
    gpus_seen: int  # by the script
    launcher: int  # its process id
    timeout: float


FOR_TWIN = "the wait for the twin"
