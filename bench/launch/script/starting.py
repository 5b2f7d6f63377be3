"""Starts a script's ranks and companions, each role in a sandbox, with a listener in each process.

A bare script is started as torchrun would start it. A launch line first runs as it is, once in each sandbox,
until it comes to start its workers. Those are then started from here, in the same sandbox, so that they find
whatever the line has written.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from bench.config.launch_line import LaunchLine, read_line, search_path
from bench.launch.log import LogWriter, log_files
from bench.launch.processes import Process, started
from bench.launch.script import line as lines
from bench.launch.script import variables
from bench.launch.script.devices import choose_devices
from bench.launch.script.launch import Launch, Role, Script, folder_in
from bench.probe.inject import SPEC_VARIABLE
from bench.probe.lines.messages import GPUS, HAS_ARGUMENTS, RANKS, Demand, LineSpec, WorkerStart
from bench.probe.mailbox import Mailbox
from bench.probe.sandbox.keeper import Sandbox, sandboxed
from bench.records.privacy import hide_arguments
from bench.system.processes import LOOPBACK, reserved_port
from bench.system.scratch import scratch_folder
from bench.system.signals import stop_signals_deferred


@dataclass(frozen=True)
class _Quarters:
    """Where the processes of one role run."""

    role: Role
    sandbox: Sandbox | None
    private: Path  # their TMPDIR


@contextmanager
def launched(
    script: Script, roles: Sequence[Role], logs: Path, write_log: LogWriter | None = None
) -> Iterator[Launch]:
    """Start the processes of each role, and kill them all afterwards.

    Their logs replace any in `logs`, unless `write_log` takes them there.
    The first role is the ranks'. A line that leads to none raises `BadInput`, `RunFailure` or `Relaunch`.
    """
    if not write_log:
        logs.mkdir(exist_ok=True)
        for log in logs.glob("*.log"):
            log.unlink()
    line = read_line(script.command)
    runs_line = script.route.calls_launcher or not line.is_bare
    packages = lines.folder_for_probe()
    if runs_line and script.preparations and packages:
        script.preparations.allow_writing_in(packages)
    with ExitStack() as stack:
        mailbox = stack.enter_context(folder_in(script.scratch))
        short_paths = stack.enter_context(scratch_folder())
        quarters = [
            _quarters_for(role, script, mailbox, short_paths / str(number), stack)
            for number, role in enumerate(roles)
        ]
        if not script.preparations:
            stack.callback(_kill_descendants, mailbox)
        running = stack.enter_context(started([], write_log or log_files(logs)))
        # These end first, while the processes that wait for those inside them are still there to reap them.
        for sandbox in filter(None, (own.sandbox for own in quarters)):
            stack.callback(sandbox.end)
        companions = [role.name for role in roles if role.name != RANKS]
        launch = Launch(script, running, companions, Mailbox(mailbox), quarters[0].sandbox, logs, runs_line)
        starter = _Starter(launch, stack)
        if runs_line:
            starter.follow_line(line, quarters)
        else:
            starter.start_bare(line, quarters)
        yield starter.launch


def _quarters_for(role: Role, script: Script, mailbox: Path, private: Path, stack: ExitStack) -> _Quarters:
    # The role's TMPDIR is in the mailbox, behind a link, since the path of a socket must be short.
    (mailbox / role.name).mkdir()
    private.symlink_to(mailbox / role.name)
    for name, message in role.files.items():
        Mailbox(mailbox).post(name, message)
    if not script.preparations:
        return _Quarters(role, None, private)
    has_network = script.allows_network or bool(script.seating and script.seating.master)
    layers = stack.enter_context(folder_in(script.scratch))
    sandbox = stack.enter_context(sandboxed(mailbox, layers, script.preparations, has_network))
    return _Quarters(role, sandbox, private)


class _Starter:
    """Starts the processes of one launch, and keeps `launch` up to date with what its line leads to."""

    def __init__(self, launch: Launch, stack: ExitStack) -> None:
        self.launch = launch
        self._stack = stack

    def start_bare(self, line: LaunchLine, quarters: Sequence[_Quarters]) -> None:
        ranks = self.launch.script.ranks
        given = {name: value for name, value in variables.inherited().items() if name != GPUS}
        start = WorkerStart(
            line.command, str(Path.cwd()), {**given, **line.variables}, Demand("", None), ranks
        )
        for own in quarters:
            self._start_workers(own, [start] * (ranks if own.role.name == RANKS else 1))

    def follow_line(self, line: LaunchLine, quarters: Sequence[_Quarters]) -> None:
        """Run the line for each role, and start its workers as soon as it has described them."""
        programs = self.launch.mailbox.folder / "programs"
        lines.write_programs(programs, has_planted=bool(self.launch.sandbox and lines.folder_for_probe()))
        imposed = [self._start_line(own, line, programs) for own in quarters]
        follower = lines.LineFollower(self.launch)
        for own, ours in zip(quarters, imposed, strict=True):
            starts = follower.workers_of(own.role.name)
            hide_arguments([starts[0].command, dict(starts[0].variables)])
            if own.role.name == RANKS:
                self._adopt(starts, ours)
            self._start_workers(
                own, [replace(s, variables=variables.without(s.variables, ours)) for s in starts]
            )
        names = [lines.name_of_line(own.role.name) for own in quarters]
        self.launch = replace(self.launch, stopped_lines=names)

    def _start_line(self, own: _Quarters, line: LaunchLine, programs: Path) -> dict[str, str]:
        """Start a role's copy of the line, and return the variables that were imposed on it.

        Each copy sees a GPU for every rank, so that a launcher chooses the same strategy in all.
        """
        script, role = self.launch.script, own.role
        gpus = script.devices.count(script.ranks, script.ranks)
        ours = variables.imposed(script, role, gpus, own.private)
        ours["PATH"] = os.pathsep.join(filter(None, [str(programs), ours.get("PATH")]))
        spec = LineSpec(
            mailbox=str(self.launch.mailbox.folder),
            side=role.name,
            launcher=0 if own.sandbox else os.getpid(),  # a parent outside the sandbox has the id 0
            ranks=script.ranks,
            insists=script.insists_on_ranks,
            most_ranks=lines.most_ranks(),
            gpus=gpus,
            arguments=role.arguments,
            guards={name: value for name, value in ours.items() if name not in variables.LISTS},
            program=script.route.programs.get(role.name) or script.route.programs.get(RANKS),
        )
        given = {**variables.inherited(), **line.variables}
        given["PATH"] = search_path(given.get("PATH", os.defpath))
        environment = variables.combined(given, ours)
        if GPUS in line.variables:
            environment[GPUS] = line.variables[GPUS]
        environment[SPEC_VARIABLE] = json.dumps({"mailbox": spec.mailbox, "line": asdict(spec)})
        self._start(lines.name_of_line(role.name), own, line.command, environment, None)
        return ours

    def _adopt(self, starts: Sequence[WorkerStart], ours: Mapping[str, str]) -> None:
        """Take the number of ranks that the line has led to, and devices for so many."""
        script, ranks = self.launch.script, starts[0].ranks
        if ranks != script.ranks:
            script = replace(script, ranks=ranks, devices=choose_devices(script.device, ranks))
        self.launch = replace(self.launch, script=script, notes=lines.notes_on(starts, script, ours))

    def _start_workers(self, own: _Quarters, starts: Sequence[WorkerStart]) -> None:
        script, role = self.launch.script, own.role
        if script.route.spawns:
            starts = [replace(starts[0], is_rank=False)]
        if script.seating and not starts[0].is_rank:  # each copy plays one of the ranks that it would spawn
            starts = [replace(starts[0], is_rank=True)] * script.ranks
        ranks = script.ranks if role.name == RANKS else 1
        gpus_seen = script.ranks if role.sees_all_gpus else ranks
        gpus = script.devices.count(ranks, gpus_seen)
        facts = {
            "listener": role.listener,
            "mailbox": str(self.launch.mailbox.folder),
            "side": role.name,
            "ranks": ranks,
            "gpus": gpus,
            "gpus_seen": gpus_seen,
            "spawns": not starts[0].is_rank,
            "is_seated": script.seating is not None,
            "launcher": starts[0].demand.launcher,
            "builds": script.route.builds,
            "timeout": script.timeout,
        }
        ours = variables.imposed(script, role, gpus, own.private)
        ours[SPEC_VARIABLE] = json.dumps({**facts, **role.settings})
        port = self._stack.enter_context(reserved_port(LOOPBACK))
        for local_rank, start in enumerate(starts):
            name, rank = role.name, script.own_ranks.start + local_rank
            if role.name == RANKS:
                name = f"{RANKS}{rank}" if start.is_rank else "script"
            command = [*start.command, *(() if HAS_ARGUMENTS in start.variables else role.arguments)]
            environment = variables.of_worker(starts, local_rank, ours, port, script.route)
            if script.seating:
                environment |= variables.of_seat(script.seating, rank)
            self._start(name, own, command, environment, start.folder, rank)

    def _start(
        self,
        name: str,
        own: _Quarters,
        command: Sequence[str],
        environment: dict[str, str],
        folder: str | None,
        rank: int | None = None,
    ) -> None:
        """Start a worker in its `folder`, or with none a copy of the line."""
        seating = self.launch.script.seating

        def enter() -> None:
            if own.sandbox:
                own.sandbox.enter()
            if seating and rank is not None:
                seating.enter(rank)
            if folder:
                os.chdir(folder)
            elif own.sandbox:
                lines.plant_probe()

        unset = list(os.environ.keys() - environment.keys())
        given = self._stack.enter_context(self.launch.script.standard_input.pipe())
        self.launch.processes.start(Process(name, 0, command, environment, enter, unset, given))


def _kill_descendants(mailbox: Path) -> None:
    """Kill the processes of a launch without a sandbox."""
    found = True
    with stop_signals_deferred():
        while found:
            found = False
            for process in lines.processes_of(mailbox):
                with suppress(psutil.Error):
                    process.kill()
                    found = True
