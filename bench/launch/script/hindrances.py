"""Finds out when the sandbox, a full TMPDIR or a shared GPU holds a script back, and mends it or says so."""

import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bench.errors import RunFailure
from bench.launch.script.sides import Launch
from bench.probe.sandbox.in_script import ATTEMPTS, REACH, WRITE
from bench.probe.sandbox.preparations import mount_points
from bench.records.privacy import mask_secrets
from bench.system.progress import print_stderr
from bench.verify.observations import Note
from bench.verify.twin.messages import Side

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


class Unprepared(Exception):
    """The view stood in the script's way. The preparations have been added to, for another launch."""


class Attempts:
    def __init__(self, mailbox: Path) -> None:
        self._path, self._offset = mailbox / ATTEMPTS, 0

    def new(self) -> list[tuple[str, str]]:
        """Return the kind and the name of each attempt since the last call."""
        found = []
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                with suppress(ValueError):  # a full disk has cut it short
                    kind, name = json.loads(line)
                    found.append((kind, name))
        return found


class Hindrances:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._preparations = launch, launch.spec.preparations
        self._attempts, self._points = Attempts(launch.mailbox.folder), mount_points()
        self._has_network = launch.spec.config.network or not self._preparations
        self._host = ""  # the first that the script could not reach

    def look(self) -> list[Note]:
        """Read what the script has tried since the last look. Raises `Unprepared`."""
        hosts = self.prepare_for_writes()
        if self._has_network or self._host or not hosts:
            return []
        self._host = mask_secrets(hosts[0])
        text = f"The script tried to reach {self._host}, but a check has no network. {_USE_NETWORK}."
        print_stderr(text)  # at once, since the script may go on trying for minutes
        return [Note(text)]

    def prepare_for_writes(self) -> list[str]:
        """Raise `Unprepared` if a new attempt to write needs it. Return the hosts among the new attempts."""
        attempts = self._attempts.new()
        self._prepare((kind, Path(name)) for kind, name in attempts if kind != REACH)
        return [name for kind, name in attempts if kind == REACH]

    def explain(self, output: str) -> str:
        """Return a sentence on what the check itself has to do with a failure, or nothing.

        `output` is the end of the log of the process that failed. Raises `Unprepared` if another launch may
        succeed, and `RunFailure` if the failure is not the script's at all.
        """
        last = "\n".join(output.splitlines()[-_LINES_OF_AN_ERROR:])
        self.refuse_if_full(last)
        return self._of_the_sandbox(last) or (_SHARED_GPU if len(self._launch.spec.gpus) == 1 else "")

    def _of_the_sandbox(self, last: str) -> str:
        if not self._preparations:
            return ""
        # A program that is not Python notes no attempts, but its error may name the path.
        self._prepare((WRITE, path) for path in _paths_in(filter(_REFUSED_WRITE.search, last.splitlines())))
        for path in _paths_in(last.splitlines()[-1:]):
            # An automounter cannot see into the sandbox, so the launcher has it mount the folder.
            os.path.lexists(path)
            if not (mount_points() - self._points).isdisjoint((path, *path.parents)):
                raise Unprepared
        if not self._has_network and _WANTS_NETWORK.search(last):
            return f"A check has no network. {_USE_NETWORK}."
        if _REFUSED_WRITE.search(last):
            return (
                "That may be the sandbox's doing: it cannot always take a write below a folder of another "
                "owner or group. Have the script write to a folder of your own."
            )
        return ""

    def refuse_if_full(self, output: str = "") -> None:
        scratch = self._launch.scratch
        if _DISK_FULL.search(output) or shutil.disk_usage(scratch).free < _LEAST_FREE_BYTES:
            raise RunFailure(
                f"the disk that holds {scratch.parent} is full. It takes the weights that the check "
                "compares, and all that the script writes, once for the ranks and once for the twin. Set "
                "TMPDIR to a folder with more room."
            )

    def _prepare(self, attempts: Iterable[tuple[str, Path]]) -> None:
        if not self._preparations:
            return
        layout, is_needed = self._launch.sandboxes[Side.RANKS].layout, False
        for kind, path in attempts:
            allow = self._preparations.allow_writing if kind == WRITE else self._preparations.allow_removing
            is_needed |= allow(path, layout)
        if is_needed:
            raise Unprepared


def _paths_in(lines: Iterable[str]) -> list[Path]:
    names = (quoted or bare for line in lines for quoted, bare in _PATH.findall(line))
    return [Path(os.path.realpath(name)) for name in names if "\0" not in name]
