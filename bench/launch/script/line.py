"""Waits while a user's launch line runs, until it has described the workers that it would start.

`bench.probe.lines` is the other half, inside the line's processes.
"""

import json
import os
import shlex
import site
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from bench.config.launch_line import REMOTE, REPEATING
from bench.config.schema import MAX_RANKS
from bench.errors import BadInput, RunFailure, plural
from bench.launch.processes import ProcessStatus
from bench.launch.script.launch import Launch, Relaunch, Script
from bench.launch.script.supervisor import Supervisor
from bench.launch.script.variables import SITE
from bench.launch.supervision import exit_reason
from bench.probe.inject import SPEC_VARIABLE
from bench.probe.lines.messages import FOLLOWED, GPUS, NO_GPUS, PROGRAM, RANKS, WORKER, WorkerStart
from bench.records.privacy import without_secrets
from bench.system.processes import Deadline

_SECONDS_BETWEEN_SEARCHES = 0.5
_BYTES_FOR_A_RANK = 2**30
_RANKS_FOR_A_CORE = 4
_LONGEST_QUOTE = 120
_PYTHON_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed")


def name_of_line(role: str) -> str:
    """Return the name of the process, and so of the log, in which a role's copy of the line runs."""
    return "line" if role == RANKS else f"line.{role}"


def most_ranks() -> int:
    """Return how many ranks a line gets on this machine without the user's insisting."""
    by_cores = _RANKS_FOR_A_CORE * max(2, len(os.sched_getaffinity(0)))
    return max(2, min(MAX_RANKS, by_cores, psutil.virtual_memory().total // _BYTES_FOR_A_RANK))


def write_programs(folder: Path, has_planted: bool) -> None:
    """Fill a folder, for the front of a line's PATH, with the programs that Lockstep answers for.

    The shell takes each for a script that starts Python on the same file. For Python it does nothing, since
    the probe acts on its name. Where `plant_probe` cannot serve, the usual programs are here too, and get the
    probe back on their path.
    """
    folder.mkdir()
    with_probe = f'"exec" "env" "PYTHONPATH={SITE}${{PYTHONPATH:+:$PYTHONPATH}}"'
    commands = dict.fromkeys((*REPEATING, *REMOTE), f'"{sys.executable}" "$0"')
    if not has_planted:
        beside = (Path(sys.executable).with_name(name) for name in _PYTHON_PROGRAMS)
        commands |= {path.name: shlex.quote(str(path)) for path in beside if path.exists()}
    for name, command in commands.items():
        (folder / name).write_text(f'#!/bin/sh\n{with_probe} {command} "$@"\n')
        (folder / name).chmod(0o700)


def folder_for_probe() -> Path | None:
    """Return a folder in which this Python looks for .pth files, and the user may write."""
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return next((Path(folder) for folder in folders if os.access(folder, os.W_OK)), None)


def plant_probe() -> None:
    """Inside a sandbox: have Python find the probe even if the line sets PYTHONPATH anew."""
    folder = folder_for_probe()
    if folder:
        with suppress(OSError):  # a Python that then misses the probe is noticed, and refused
            (folder / "lockstep-probe.pth").write_text(f"import sys; sys.path.insert(0, {str(SITE)!r})\n")


def processes_of(mailbox: Path) -> Iterator[psutil.Process]:
    """Yield the processes of a launch, even those that have left their parents. They know its mailbox."""
    marker = json.dumps(str(mailbox))
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if marker in process.environ().get(SPEC_VARIABLE, ""):
                yield process


class LineFollower:
    """Follows a launch whose processes are the copies of a line, one for each role."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._mailbox = launch.mailbox
        self._supervisor = Supervisor(launch, lambda _: None)
        self._next_search = Deadline(_SECONDS_BETWEEN_SEARCHES)

    def workers_of(self, role: str) -> list[WorkerStart]:
        """Wait for a role's workers, by rank. Raise `BadInput`, `RunFailure` or `Relaunch` if none come."""
        supervisor = self._supervisor
        has_ended = False
        while True:
            supervisor.refresh()
            supervisor.attend()
            supervisor.hindrances.prepare_for_writes()
            starts = self._posted(role)
            if starts:
                return starts
            self._take_program(role)
            status = supervisor.statuses[name_of_line(role)]
            if has_ended or supervisor.is_late():
                raise self._failure(role, status, has_ended)
            if self._next_search.has_passed():
                self._next_search = Deadline(_SECONDS_BETWEEN_SEARCHES)
                # A shell may end before the launcher that it has put in the background.
                has_ended = not self._search(role) and status.exitcode is not None
            supervisor.wait()

    def _posted(self, role: str) -> list[WorkerStart]:
        """Return a role's workers if all have been described, and else none."""
        if not self._mailbox.has(f"{WORKER}.{role}.0"):
            return []
        first: WorkerStart = self._mailbox.read(f"{WORKER}.{role}.0")
        names = [f"{WORKER}.{role}.{rank}" for rank in range(first.ranks if first.is_rank else 1)]
        return list(map(self._mailbox.read, names)) if all(map(self._mailbox.has, names)) else []

    def _take_program(self, role: str) -> None:
        """Raise `Relaunch` if a program of the line has turned out to train with no launcher before it."""
        if not self._mailbox.has(f"{PROGRAM}.{role}"):
            return
        program, known = self._mailbox.read(f"{PROGRAM}.{role}"), self._launch.script.route.programs
        earlier = known.get(role) or known.get(RANKS)
        if earlier:
            raise RunFailure(
                f"the line starts other programs each time it runs: first {earlier.name} trained, and "
                f"then {program.name}. After -- give the command that trains."
            )
        known[role] = program
        raise Relaunch(f"The line trains in {program.name}, so it is run again, to take over from there.")

    def _search(self, role: str) -> bool:
        """Return whether any process of a role's line is left. Refuse one that has torch but no probe."""
        found = []
        for process in processes_of(self._mailbox.folder):
            with suppress(psutil.Error, OSError, KeyError):
                if json.loads(process.environ()[SPEC_VARIABLE])["line"]["side"] == role:
                    found += [process, *process.children()]
        for process in found:
            with suppress(psutil.Error, OSError):
                if _has_torch_unseen(process):
                    raise BadInput(
                        f"The line starts {process.cmdline()[0]} in a way that keeps Lockstep out of it, as "
                        "env -i and python -I do, or a PYTHONPATH that is set anew. Add to PYTHONPATH "
                        "instead, or after -- give the command that trains."
                    )
        return bool(found)

    def _failure(self, role: str, status: ProcessStatus, has_ended: bool) -> RunFailure:
        supervisor, script = self._supervisor, self._launch.script
        hindrance = supervisor.hindrances.explain(status)
        supervisor.show_log(status)
        status.error = supervisor.error_of(status) if status.exitcode else None
        line = "the line" if role == RANKS else f"the {role}'s copy of the line"
        started = len(list(self._mailbox.folder.glob(f"{WORKER}.{role}.*")))
        if started:
            problem = f"{line} started only {started} of its ranks. All have to run on this machine"
        elif not has_ended:
            problem = f"{line} came to no launcher in timeout={script.timeout:g} seconds. Raise timeout"
        elif status.exitcode:
            problem = f"{line} {exit_reason(status)}, before it started any rank"
            hindrance = hindrance or f"If it needs more than the {script.ranks} GPUs that it saw, set ranks."
        else:
            problem = f"{line} ended, and had neither started ranks nor trained with a torch optimizer"
        log = self._launch.logs / f"{status.name}.log"
        return RunFailure(" ".join(filter(None, [f"{problem}.", hindrance, f"Its log is {log}"])))


def _has_torch_unseen(process: psutil.Process) -> bool:
    if b"libtorch_python" not in Path(f"/proc/{process.pid}/maps").read_bytes():
        return False
    descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
    return not any(descriptor.readlink().name == FOLLOWED for descriptor in descriptors)


def notes_on(starts: Sequence[WorkerStart], script: Script, given: Mapping[str, str]) -> list[str]:
    """Say what the line has led to, and where that is not what it asked for. `given` were its variables."""
    first = starts[0]
    demand = first.demand
    words = [Path(first.command[0]).name, *(word for word in first.command[1:] if word != "-u")]
    command = textwrap.shorten(shlex.join(without_secrets(words)), _LONGEST_QUOTE, placeholder=" ...")
    who = f"{plural(len(starts), 'rank')} of" if first.is_rank else "the ranks that are started by"
    notes = [f"The line ran up to its first launch, and no further: {who} `{command}`."]
    if first.is_rank and demand.ranks not in (None, len(starts)):
        winner = "nodes and nproc_per_node" if script.seating else f"ranks={len(starts)}"
        notes.append(f"The line asks for {plural(demand.ranks or 0, 'rank')}, but {winner} won.")
    if demand.hosts > 1 and not script.seating:
        notes.append(f"The line is for {demand.hosts} nodes, but all ranks ran on this machine, as one node.")
    if Path(first.command[0]).name.startswith("python") and _is_another_python(first):
        notes.append(f"The ranks ran under {first.command[0]}, and the record's versions are Lockstep's own.")
    chosen = first.variables.get(GPUS, given.get(GPUS))
    if script.devices.kind == "cuda" and chosen not in (None, given.get(GPUS), *NO_GPUS):
        notes.append(f"Lockstep chose the GPUs, and not the line. To choose them, set {GPUS} for Lockstep.")
    return notes


def _is_another_python(start: WorkerStart) -> bool:
    python = Path(start.command[0])
    return python.is_absolute() and python.parent != Path(sys.executable).parent
