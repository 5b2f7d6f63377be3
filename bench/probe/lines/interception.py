"""Recognises the point at which a launch line comes to its training, and describes that to Lockstep.

There are three such points:

1. A launcher is about to start its workers (launchers.py), or a process starts with a rank's variables.
2. A process that a loop of the user's own has started joins a process group.
3. A program starts ranks with multiprocessing, or trains all by itself. See `Program`.
"""

import inspect
import itertools
import json
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from importlib import import_module
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from bench.probe.lines import messages
from bench.probe.lines.messages import RANKS, Demand, LineSpec, Program, WorkerStart
from bench.system.patching import around, once_imported

_DEMAND = "LOCKSTEP_DEMAND"  # that of the outermost launcher, since one may call another
_PROGRAM = "LOCKSTEP_PROGRAM"  # the name of the program that a process belongs to, and its number
_FIRST_PYTHON = "LOCKSTEP_FIRST_PYTHON"  # the id of the first Python process of a rank
_LONGEST_NAME = 100  # it becomes part of a file's
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class Interceptor:
    """Stands in one Python process of a line, from its start."""

    def __init__(self, spec: LineSpec) -> None:
        self.spec = spec
        self._pid = os.getpid()
        self._command = [sys.executable, *sys.orig_argv[1:]]
        self._name = Path(own_module() or sys.argv[0]).name[:_LONGEST_NAME]
        self._folder = str(Path.cwd())
        self._variables = dict(os.environ)
        self._is_helper = any(word.startswith("from multiprocessing.") for word in self._command)

    def install(self) -> None:
        """Stop here if this process is a worker. Otherwise watch what it goes on to do."""
        spec = self.spec
        os.open(Path(spec.mailbox, messages.FOLLOWED), os.O_RDONLY | os.O_CREAT)
        if not self._is_helper:
            self._stop_if_known()
        hides_gpus = os.environ.get(messages.GPUS) in messages.NO_GPUS
        os.environ.update({k: v for k, v in spec.guards.items() if not (k == messages.GPUS and hides_gpus)})
        if os.getppid() == spec.launcher and messages.HAS_ARGUMENTS not in os.environ:
            # This is the program that the user has typed, so it gets the arguments as if they were typed too.
            sys.argv.extend(spec.arguments)
            os.environ[messages.HAS_ARGUMENTS] = "1"
        once_imported("torch", self._watch_torch)
        around(sys, "excepthook")(self._on_error)

    # For a launcher.

    def ranks_for(self, demand: Demand) -> int:
        """Return how many workers a launcher is to start, or refuse the line."""
        spec = self.spec
        asked = Demand(*json.loads(os.environ.setdefault(_DEMAND, json.dumps(astuple(demand)))))
        if spec.side != RANKS:
            return 1
        if spec.insists or asked.ranks is None:
            return spec.ranks
        if asked.ranks < 2:
            self.refuse(
                f"The line trains in one process, under {asked.launcher}, so it has no ranks to compare. "
                "Write ranks=2 before -- to run it on two. If that step only prepares the training, run it "
                "beforehand, and give the line without it."
            )
        if asked.ranks > spec.most_ranks:
            self.refuse(
                f"The line asks {asked.launcher} for {asked.ranks} ranks. All of them would run on this "
                f"machine, which has the cores and memory for {spec.most_ranks}. Write ranks=2 before --, "
                f"or ranks={asked.ranks} to try it all the same."
            )
        return asked.ranks

    def hand_over(
        self, demand: Demand, start_of: Callable[[int], tuple[Sequence[str], Mapping[str, str]]]
    ) -> NoReturn:
        """Describe all workers. `start_of` gives a rank's command, and what it adds to the variables."""
        ranks = self.ranks_for(demand)
        variables = dict(os.environ)
        if messages.GPUS in self._variables:  # as the line chose them
            variables[messages.GPUS] = self._variables[messages.GPUS]
        for rank in range(ranks):
            command, added = start_of(rank)
            self._post(rank, WorkerStart(command, str(Path.cwd()), {**variables, **added}, _asked(), ranks))
        messages.halt()

    def report_program(self, demand: Demand, is_rank: bool) -> NoReturn:
        """Say that the program to which this process belongs is what trains."""
        name, earlier = json.loads(os.environ[_PROGRAM])
        if is_rank:
            self.ranks_for(demand)
        program = Program(name, earlier, demand, is_rank)
        messages.post_and_halt(self.spec.mailbox, f"{messages.PROGRAM}.{self.spec.side}", program)

    def report_one_process(self, *_: object) -> NoReturn:
        """Say that this process trains alone. For a companion that is just what is wanted."""
        self.report_program(Demand(self._name, 1), is_rank=self.spec.side == RANKS)

    def refuse(self, reason: str) -> NoReturn:
        messages.refuse(self.spec.mailbox, reason)

    # The process itself.

    def _stop_if_known(self) -> None:
        name, earlier = self._name, self._count_earlier()
        os.environ[_PROGRAM] = json.dumps([name, earlier])
        program = self.spec.program
        if program and (program.name, program.earlier) == (name, earlier):
            demand = program.demand
            if program.is_rank:
                self.hand_over(demand, lambda rank: (self._command, {}))
            ranks = max(demand.ranks or 0, self.spec.ranks)
            self._post(0, WorkerStart(self._command, self._folder, self._variables, demand, ranks, False))
            messages.halt()
        # RANK alone would not do: a cluster's scheduler sets it, and WORLD_SIZE, for torchrun's own options.
        world_size = os.environ.get("WORLD_SIZE", "")
        is_in_a_job = world_size.isdigit() and (int(world_size) > 1 or _DEMAND in os.environ)
        if is_in_a_job and "LOCAL_RANK" in os.environ:
            self._hand_over_itself(int(os.environ.get("RANK", os.environ["LOCAL_RANK"])), int(world_size))

    def _count_earlier(self) -> int:
        """Return how many processes of this one's name the line has started before it."""
        name = f"started.{self.spec.side}.{self._name}"
        return next(n for n in itertools.count() if messages.post(self.spec.mailbox, f"{name}.{n}", b""))

    def _hand_over_itself(self, rank: int, world_size: int) -> NoReturn:
        ranks = self.ranks_for(Demand("a loop of its own", world_size))
        if self.spec.side == RANKS and ranks != world_size:
            self.refuse(
                f"The line starts its {world_size} ranks one by one, so ranks={ranks} cannot change their "
                "number. Leave ranks out, or give only the script after --."
            )
        self._post(rank, WorkerStart(self._command, self._folder, self._variables, _asked(), ranks))
        messages.halt()

    def _post(self, rank: int, start: WorkerStart) -> None:
        name = f"{messages.WORKER}.{self.spec.side}.{rank}"
        if messages.post(self.spec.mailbox, name, pickle.dumps(start)):
            return
        # The same job again is another node's part of it.
        if pickle.loads(Path(self.spec.mailbox, name).read_bytes()).command != start.command:
            self.refuse("The line starts several jobs at the same time. After -- give the command of one.")

    def _watch_torch(self, torch: ModuleType) -> None:
        if self.spec.gpus < self.spec.ranks:
            stand_in = import_module("bench.probe.stand_ins.cuda").StandIn(
                self.spec.gpus, self.spec.ranks, {}
            )
            stand_in.install()
            stand_in.__enter__()
        _watch_ranks_begin(torch, self._on_spawning, self._on_joining)
        import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(self.report_one_process)

    def _on_spawning(self, ranks: int | None) -> NoReturn:
        self.report_program(Demand("multiprocessing", ranks), is_rank=False)

    def _on_joining(self, rank: int, world_size: int) -> NoReturn:
        if self._is_helper or os.getpid() != self._pid:
            self._on_spawning(world_size)
        if world_size < 2 or rank < 0:
            self.report_one_process()
        self._hand_over_itself(rank, world_size)

    def _on_error(
        self, original: Any, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Know a script that is written for torchrun by its failure to find its rank."""
        if isinstance(error, KeyError) and error.args and error.args[0] in _RANK_VARIABLES:
            self.report_one_process()
        original(kind, error, trace)


def watch_rank(mailbox: str) -> None:
    """In a process that was started as a rank, or below one: tell Lockstep if it starts ranks of its own."""
    os.environ.setdefault(_FIRST_PYTHON, str(os.getpid()))

    def on_spawning(ranks: int | None) -> NoReturn:
        messages.post_and_halt(mailbox, messages.SPAWNS)

    def on_joining(rank: int, world_size: int) -> None:
        if os.environ[_FIRST_PYTHON] != str(os.getpid()):
            on_spawning(world_size)

    once_imported("torch", lambda torch: _watch_ranks_begin(torch, on_spawning, on_joining))


def _watch_ranks_begin(
    torch: Any, on_spawning: Callable[[int | None], object], on_joining: Callable[[int, int], object]
) -> None:
    """Call `on_spawning` with a number of ranks, and `on_joining` with a rank and the world size, or -1."""
    if not hasattr(torch, "distributed"):
        return
    dist = torch.distributed

    @around(import_module("torch.multiprocessing.spawn"), "start_processes", torch.multiprocessing)
    def _(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if not dist.is_initialized():
            on_spawning(inspect.signature(original).bind(*arguments, **named).arguments.get("nprocs"))
        return original(*arguments, **named)

    @around(dist.distributed_c10d, "init_process_group", dist, import_module("torch.distributed.device_mesh"))
    def _(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **named).arguments
        on_joining(given_or_set(given, "rank"), given_or_set(given, "world_size"))
        return original(*arguments, **named)


def given_or_set(given: Mapping[str, Any], name: str) -> int:
    """Return an argument of `init_process_group`, or else the variable that stands for it, or else -1."""
    if given.get(name, -1) >= 0:
        return int(given[name])
    return int(os.environ.get(name.upper(), -1))


def _asked() -> Demand:
    return Demand(*json.loads(os.environ[_DEMAND]))


def own_module() -> str | None:
    """Return the module that this process, which has only just started, runs with `-m`."""
    return sys.orig_argv[-len(sys.argv)].removeprefix("-m") if sys.argv[0] == "-m" else None
