"""Finds out when the sandbox, a full TMPDIR or a shared GPU holds a script back, and mends it or says so.

It goes by the attempts that the script's processes note, and by the last lines of one that has failed. What a
better prepared sandbox would mend raises `Relaunch`, and a full disk raises `RunFailure`.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from bench.errors import RunFailure
from bench.launch.script.launch import Launch, Relaunch
from bench.probe.sandbox.in_script import ATTEMPTS, REACH, WRITE
from bench.probe.sandbox.preparations import mount_points
from bench.records.privacy import mask_secrets
from bench.system.console import print_stderr

_USE_NETWORK = "Fetch what it needs beforehand, or use network=true, which lets it download and also upload"
_SHARED_GPU = (
    "The ranks shared one GPU, over gloo, and that may be the cause rather than the script. To find out, "
    "leave out device=cuda."
)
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
_LINES_OF_AN_ERROR = 60


class Hindrances:
    """What has stood in the way of one launch. `note` is called with what the user should know of it."""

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
            text = f"The script tried to reach {host}, but a check has no network. {_USE_NETWORK}."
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

    def explain(self, output: str) -> str:
        """Return a sentence on what the launch has to do with a failure whose log ends so, or nothing."""
        last = "\n".join(output.splitlines()[-_LINES_OF_AN_ERROR:])
        self.refuse_if_full(last)
        of_sandbox = self._of_the_sandbox(last) if self._launch.sandbox else ""
        return of_sandbox or (_SHARED_GPU if len(self._launch.script.gpus) == 1 else "")

    def refuse_if_full(self, output: str = "") -> None:
        """Raise `RunFailure` if the temporary folder is full, or if `output` says that a disk is."""
        scratch = self._launch.script.scratch
        if _DISK_FULL.search(output) or shutil.disk_usage(scratch).free < _LEAST_FREE_BYTES:
            raise RunFailure(
                f"the disk that holds {scratch.parent} is full. It takes the weights that the check "
                "compares, and all that the script writes, once for the ranks and once for the twin. Set "
                "TMPDIR to a folder with more room."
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
            return f"A check has no network. {_USE_NETWORK}."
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
