"""Watches one launch of a script, and says whether its ranks run on, have ended or are stuck.

A failure or a stall of the script is raised as `RunFailure`, with the script's own traceback shown. What any
other ending means is left to the caller.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from bench import simulator
from bench.errors import BadInput, RunFailure
from bench.launch.processes import ProcessStatus
from bench.launch.script.launch import Launch, NeedsBuild, Relaunch
from bench.launch.script.whereabouts import Whereabouts
from bench.launch.supervision import ProcessFailure, blame_exit, is_victim
from bench.probe.lines.messages import LAUNCHES, NEEDS_BUILD, RANKS, REFUSED, SPAWNS
from bench.probe.mailbox import GAVE_UP, RELAUNCH
from bench.probe.sandbox.in_script import ATTEMPTS, REACH, WRITE
from bench.probe.sandbox.preparations import mount_points
from bench.records.privacy import mask_secrets
from bench.system.console import print_stderr
from bench.system.processes import Deadline

_POLL_SECONDS = 0.01
_SECONDS_TO_SETTLE = 1.0  # when one rank fails, the others follow
_MISMATCH = re.compile(
    r"op\.preamble\.length|Received data size doesn't match|mismatch between collectives|"
    + re.escape(simulator.MISMATCH)
)
_LOST_UNDER_BYTEPS = re.compile(r"The exchange failed: rank \d+ .* has ended or died")
_SPAWNED = re.compile(r"(?i)process (\d+) terminated with")  # as torch.multiprocessing puts it
_LINES_OF_AN_ERROR = 60
_TRACEBACK = "Traceback (most recent call last):"
_USE_NETWORK = "Fetch what it needs beforehand, or use network=true, which lets it download and also upload"
_ON_ONE_GPU = "Duplicate GPU detected"  # as NCCL puts it
_SHOWN_ONE_GPU = (
    "The script puts all its ranks on one GPU, which NCCL refuses. So each was shown only its own, as by "
    "Slurm's --gpus-per-task=1. Under torchrun, it must first call torch.cuda.set_device(local_rank)."
)
_SHARED_GPU = (
    "The ranks shared one GPU, over gloo, and that may be the cause rather than the script. To find out, "
    "leave out device=cuda."
)
_WANTS_CUDA = re.compile(
    r"no NVIDIA driver|not compiled with CUDA|No CUDA GPUs are available|SyncBatchNorm.* GPU"
)
_NO_GPU = "The CPU stood in for the GPUs, and cannot do all that they do. Use device=simulated."
# As the C library, urllib, requests, httpx, curl, wget, git and Hugging Face's libraries put it.
_WANTS_NETWORK = re.compile(
    r"name resolution|name or service not known|network is unreachable|connection refused"
    r"|(could not|unable to) resolve host|(couldn't|could not|cannot|failed to) (connect to|reach|download)"
    r"|URLError|Connect(ion)?Error|offline ?mode|HF_HUB_OFFLINE|outgoing traffic|LocalEntryNotFound",
    flags=re.IGNORECASE,
)
_REFUSED_WRITE = re.compile(r"Value too large for defined data type|Read-only file system")
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded|database or disk is full")
_PATH = re.compile(r"""['"\u2018]([^'"\u2019\n]+)['"\u2019]|([^\s'":]*/[^\s'":]+)""")
_LEAST_FREE_BYTES = 2**20


class LaunchState(Enum):
    """How the ranks of a launch are doing, taken together."""

    RUNNING = auto()
    FINISHED = auto()  # all have made the steps
    EXITED = auto()  # all have exited with status 0 before that
    DEADLOCKED = auto()  # they wait for each other, at different places
    MISMATCHED = auto()  # they failed, but only because their collectives did not match


class Supervisor:
    """Call `look` and then `state` in a loop, with `wait` in between, and `restart_clock` after each update.

    `note` is called with whatever the user should know about the launch.
    """

    def __init__(self, launch: Launch, note: Callable[[str], None]) -> None:
        self._launch = launch
        self._deadline = Deadline(launch.script.timeout)
        self.hindrances = Hindrances(launch, note)
        for text in launch.notes:
            note(text)
        if launch.script.route.shows_one_gpu:
            note(_SHOWN_ONE_GPU)
        outer_pid = launch.sandbox.outer_pid if launch.sandbox else lambda pid: pid
        devices = launch.script.devices
        has_real_nccl = len(devices.gpus) > 1 and devices.kind == "cuda"  # the simulated one does not spin
        seated = launch.script.own_ranks if launch.script.seating else None
        self.whereabouts = Whereabouts(launch.mailbox, outer_pid, has_real_nccl, seated)
        # The statuses by name, as of the last `refresh`. Ranks that the script spawns count as one process.
        self.statuses: dict[str, ProcessStatus] = {}

    @property
    def ranks(self) -> list[ProcessStatus]:
        return [status for name, status in self.statuses.items() if name not in self._launch.companions]

    @property
    def has_failed(self) -> bool:
        return any(status.exitcode for status in self.ranks)

    @property
    def has_exited(self) -> bool:
        """Whether all ranks have exited with status 0."""
        return all(status.exitcode == 0 for status in self.ranks)

    def refresh(self) -> None:
        """Take the statuses. Read the mailbox afterwards, to see all that an ended process has posted."""
        statuses, stopped = self._launch.processes.statuses(), self._launch.stopped_lines
        self.statuses = {status.name: status for status in statuses if status.name not in stopped}

    def look(self) -> None:
        """Refresh, and attend to the script's input and its attempts. Raise `Relaunch` if it needs one."""
        self.refresh()
        self.whereabouts.look()
        self.hindrances.look()
        self.attend()

    def attend(self) -> None:
        """Feed the script's input, and raise `Relaunch`, `NeedsBuild` or `BadInput` if it asks to."""
        script, mailbox = self._launch.script, self._launch.mailbox
        script.standard_input.feed()
        if mailbox.has(REFUSED):
            raise BadInput(mask_secrets((mailbox.folder / REFUSED).read_text()))
        if mailbox.has(LAUNCHES) and self._launch.runs_line:
            raise BadInput(
                "The ranks of the line call a launcher in their turn. After -- give the inner one."
            )
        if mailbox.has(LAUNCHES):
            script.route.calls_launcher, script.route.spawns = True, False
            raise Relaunch("The script calls a launcher, so it is started again, once.")
        if mailbox.has(NEEDS_BUILD):
            raise NeedsBuild(mailbox.read(NEEDS_BUILD))
        if mailbox.has(SPAWNS):
            script.route.spawns = True
            raise Relaunch("The script starts its own ranks, so it is started again, once.")
        if mailbox.has(RELAUNCH):
            raise Relaunch(**mailbox.read(RELAUNCH))

    def wait(self) -> None:
        """Wait a moment, or until a process has output."""
        self._launch.processes.poll(_POLL_SECONDS)

    def wait_for(self, message: str, is_in_vain: Callable[[], bool], deadline: Deadline) -> bool:
        """Wait for a message in the mailbox, and return whether it came. No failure is raised meanwhile."""
        self.refresh()
        while not (self._launch.mailbox.has(message) or is_in_vain() or deadline.has_passed()):
            self.wait()
            self.refresh()
        return self._launch.mailbox.has(message)

    def restart_clock(self) -> None:
        self._deadline = Deadline(self._launch.script.timeout)

    def is_late(self) -> bool:
        """Return whether the timeout has passed since the clock was restarted."""
        return self._deadline.has_passed()

    def why_given_up(self, name: str = f"{RANKS}*") -> str | None:
        """Return why the listener in this process, or in any rank, has stopped following the script."""
        path = next(self._launch.mailbox.folder.glob(f"{GAVE_UP}.{name}"), None)
        return self._launch.mailbox.read(path.name) if path else None

    def state(self, steps: int) -> LaunchState:
        """Return the state of ranks that are to make `steps`. Raise `RunFailure` if they fail or stall."""
        whereabouts, timeout = self.whereabouts, self._launch.script.timeout
        if self.has_failed:
            self._raise_failure()
            return LaunchState.MISMATCHED
        if 0 < whereabouts.world_size == len(whereabouts.finished(steps)):
            return LaunchState.FINISHED
        if self.has_exited:
            return LaunchState.EXITED
        if whereabouts.are_deadlocked():
            return LaunchState.DEADLOCKED
        if not self.is_late():
            return LaunchState.RUNNING
        if time.monotonic() - whereabouts.moved_at > timeout / 2 and whereabouts.are_all_waiting():
            return LaunchState.DEADLOCKED
        hindrance = self.hindrances.explain(self.ranks[0])
        places = whereabouts.describe() or "No rank has called init_process_group"
        raise RunFailure(
            f"the script made no update in timeout={timeout:g} seconds. Raise timeout if it is only slow. "
            f"{places}. {hindrance}".rstrip()
        )

    def error_of(self, status: ProcessStatus) -> str | None:
        """Return the error that a process's last traceback ends in, if its log has one."""
        _, found, lines = self._launch.log_of(status.name).rpartition(_TRACEBACK)
        error = re.search(r"(?m)^\S.*", lines) if found else None
        return error[0].rstrip(".") if error else None

    def mismatch(self) -> str:
        """Return the line in which the simulated NCCL has named two calls that do not match, if it has."""
        logs = "\n".join(self._launch.log_of(status.name) for status in self.ranks)
        found = re.search(f"{re.escape(simulator.MISMATCH)}.*", logs)
        return found[0] if found else ""

    def show_log(self, status: ProcessStatus) -> None:
        """Print a process's last traceback, or else its last lines."""
        _, found, after = self._launch.log_of(status.name).rpartition(_TRACEBACK)
        lines = (found + after).splitlines() if found else after.splitlines()[-_LINES_OF_AN_ERROR:]
        print_stderr("\n".join([f"From {status.name}.log:", *lines]))

    def _raise_failure(self) -> None:
        """Blame a rank that has an error of its own. Return only if all merely lost or mismatched a peer."""
        settled = Deadline(_SECONDS_TO_SETTLE)
        while not settled.has_passed():
            self.wait()
        self.whereabouts.look()
        self.hindrances.look()
        self.hindrances.refuse_if_full()
        self.refresh()
        failed = [replace(status, error=self.error_of(status)) for status in self.ranks if status.exitcode]
        route = self._launch.script.route
        is_on_one_gpu = any(_ON_ONE_GPU in self._launch.log_of(status.name) for status in failed)
        if is_on_one_gpu and not (route.shows_one_gpu or route.spawns):
            route.shows_one_gpu = True
            raise Relaunch("The ranks all took one GPU, so they are started again, with each seeing its own.")
        own = [status for status in failed if not self._follows_from_a_peer(status)]
        if not own and self.whereabouts.positions:
            return
        blamed = own or failed
        hindrances = [self.hindrances.explain(status) for status in blamed]
        self.show_log(blamed[0])
        failure = blame_exit(blamed, self._launch.logs)
        spawned = _SPAWNED.search(self._launch.log_of(blamed[0].name))
        sentences = [failure.cause, spawned and f"That was its process {spawned[1]}.", *hindrances]
        raise ProcessFailure(" ".join(dict.fromkeys(filter(None, sentences))), failure.advice)

    def _follows_from_a_peer(self, status: ProcessStatus) -> bool:
        has_lost_one = is_victim(status) or _LOST_UNDER_BYTEPS.search(status.error or "")
        return bool(has_lost_one or _MISMATCH.search(self._launch.log_of(status.name)))


class Hindrances:
    """Finds out when the sandbox, a full TMPDIR or a shared GPU holds a script back, and mends it or says so.

    It goes by the attempts that the script's processes note, and by the last lines of one that has failed.
    What a better prepared sandbox would mend raises `Relaunch`, and a full disk raises `RunFailure`.
    """

    def __init__(self, launch: Launch, note: Callable[[str], None]) -> None:
        self._launch = launch
        self._note = note
        self._points = mount_points()
        self._bytes_read = 0  # of the attempts
        self._has_noted_network = False

    def look(self) -> None:
        """Read what the script has tried since the last look, and note the first host that it can't reach."""
        hosts = self.prepare_for_writes()
        if hosts and self._launch.script.is_contained and not self._has_noted_network:
            self._has_noted_network = True
            host = mask_secrets(hosts[0])
            text = f"The script tried to reach {host}, but its sandbox has no network. {_USE_NETWORK}."
            print_stderr(text)  # at once, since the script may go on trying for minutes
            self._note(text)

    def prepare_for_writes(self) -> list[str]:
        """Raise `Relaunch` if a new attempt to write needs it. Return the hosts among the new attempts."""
        attempts = []
        with suppress(FileNotFoundError), (self._launch.mailbox.folder / ATTEMPTS).open("rb") as file:
            file.seek(self._bytes_read)
            while (line := file.readline()).endswith(b"\n"):
                self._bytes_read += len(line)
                with suppress(ValueError):  # a full disk has cut it short
                    attempts.append(json.loads(line))
        self._prepare((kind, Path(name)) for kind, name in attempts if kind != REACH)
        return [name for kind, name in attempts if kind == REACH]

    def explain(self, status: ProcessStatus) -> str:
        """Return a sentence on what the launch has to do with a process's trouble, or nothing."""
        last = "\n".join(self._launch.log_of(status.name).splitlines()[-_LINES_OF_AN_ERROR:])
        self.refuse_if_full(last)
        of_sandbox = self._of_the_sandbox(last) if self._launch.sandbox else ""
        script = self._launch.script
        if not script.devices.gpus and _WANTS_CUDA.search(last):
            return of_sandbox or _NO_GPU
        return of_sandbox or (_SHARED_GPU if len(script.devices.gpus) == 1 < script.ranks else "")

    def refuse_if_full(self, output: str = "") -> None:
        """Raise `RunFailure` if the temporary folder is full, or if `output` says that a disk is."""
        scratch = self._launch.script.scratch
        if _DISK_FULL.search(output) or shutil.disk_usage(scratch).free < _LEAST_FREE_BYTES:
            raise RunFailure(
                f"the disk that holds {scratch.parent} is full. It takes all that the script writes, and in "
                "a check also the twin's copy of that and the weights that are compared. Set TMPDIR to a "
                "folder with more room."
            )

    def _of_the_sandbox(self, last: str) -> str:
        # A program that is not Python notes no attempts, but its error may name the path.
        self._prepare((WRITE, path) for path in _paths_in(filter(_REFUSED_WRITE.search, last.splitlines())))
        for path in _paths_in(last.splitlines()[-1:]):
            # An automounter cannot see into the sandbox, so the launcher has it mount the folder.
            os.path.lexists(path)
            if not (mount_points() - self._points).isdisjoint((path, *path.parents)):
                raise Relaunch
        if self._launch.script.is_contained and _WANTS_NETWORK.search(last):
            return f"The script's sandbox has no network. {_USE_NETWORK}."
        if _REFUSED_WRITE.search(last):
            return (
                "That may be the sandbox's doing: it cannot always take a write below a folder of another "
                "owner or group. Have the script write to a folder of your own."
            )
        return ""

    def _prepare(self, attempts: Iterable[tuple[str, Path]]) -> None:
        """Prepare the next sandbox for these attempts, and raise `Relaunch` if this one hindered any."""
        preparations, sandbox = self._launch.script.preparations, self._launch.sandbox
        if not (preparations and sandbox):
            return
        is_needed = False
        for kind, path in attempts:
            allow = preparations.allow_writing if kind == WRITE else preparations.allow_removing
            is_needed |= allow(path, sandbox.layout)
        if is_needed:
            raise Relaunch


def _paths_in(lines: Iterable[str]) -> list[Path]:
    names = (quoted or bare for line in lines for quoted, bare in _PATH.findall(line))
    return [Path(os.path.realpath(name)) for name in names if "\0" not in name]
