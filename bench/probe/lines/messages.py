"""What the processes of a launch line are told, and what they post to the mailbox."""

import os
import pickle
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

RANKS = "rank"  # the role of the ranks, whose processes are named rank0, rank1 and so on
# The names of the messages.
WORKER = "worker"  # with a role and a rank, as in `worker.rank.0`: a `WorkerStart`
PROGRAM = "program"  # with a role: a `Program`
REFUSED = "refused"  # plain text, on why the line cannot be followed. sitecustomize.py may write it too
SPAWNS, LAUNCHES = "spawns", "launches"  # a rank starts ranks of its own: by itself, or through a launcher
NEEDS_BUILD = "needs_build"  # the package, Horovod's or BytePS's, that a rank imports and the cache lacks
FOLLOWED = "followed"  # an empty file, which each Python process of a line keeps open
# Set once a process has been given its role's arguments, which it then has to pass on.
HAS_ARGUMENTS = "LOCKSTEP_HAS_ARGUMENTS"
GPUS = "CUDA_VISIBLE_DEVICES"
NO_GPUS = ("", "-1")


@dataclass(frozen=True)
class Demand:
    """What a line asks for."""

    launcher: str  # its name, for a note
    ranks: int | None  # in all, or None for as many as there are GPUs
    hosts: int = 1


@dataclass(frozen=True)
class WorkerStart:
    """How a line would have started one worker."""

    command: Sequence[str]
    folder: str
    variables: Mapping[str, str]  # all of them
    demand: Demand
    ranks: int  # that are to be started
    is_rank: bool = True  # or else it is started once, with no rank's variables, and does the rest itself


@dataclass(frozen=True)
class Program:
    """A Python process of a line that has turned out to be what trains, with no launcher before it.

    By then it may have changed files, so the line is run anew, and that process is stopped as it starts.
    It is known by its name, since its arguments may hold a date or a temporary file's name.
    """

    name: str  # of the script or the module
    earlier: int  # the number of processes with that name that the line starts before it
    demand: Demand
    is_rank: bool  # as in `WorkerStart`


@dataclass(frozen=True)
class LineSpec:
    """What Lockstep tells each process of a line."""

    mailbox: str
    side: str  # the role's name
    launcher: int  # Lockstep's process id, as the line's first process sees it
    ranks: int  # and so the GPUs that the line sees
    insists: bool  # on that number, whatever the line asks for
    most_ranks: int
    gpus: int  # that it really has
    arguments: Sequence[str]  # the role's
    guards: Mapping[str, str]  # variables that the line may not change
    program: Program | None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "LineSpec":
        program = fields["program"]
        if program:
            program = Program(**program | {"demand": Demand(**program["demand"])})
        return cls(**fields | {"program": program})


def post(mailbox: str, name: str, content: bytes) -> bool:
    """Make a file appear whole, unless another process has been first. Return whether this one was."""
    partial = Path(mailbox, f".{name}.{os.urandom(8).hex()}")
    partial.write_bytes(content)
    try:
        os.link(partial, Path(mailbox, name))
    except FileExistsError:
        return False
    finally:
        partial.unlink()
    return True


def post_and_halt(mailbox: str, name: str, message: object = None) -> NoReturn:
    post(mailbox, name, pickle.dumps(message))
    halt()


def refuse(mailbox: str, reason: str) -> NoReturn:
    post(mailbox, REFUSED, reason.encode())
    halt()


def halt() -> NoReturn:
    """Wait until Lockstep ends the process. So the line goes no further, and its files stay."""
    while True:
        threading.Event().wait()
