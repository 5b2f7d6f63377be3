"""The keys of `check`, and the reading of its command line."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench.config.launch_line import read_line
from bench.config.schema import CONF, MAX_RANKS, causes_in, key
from bench.config.settings import read_keys
from bench.config.validate import validate_causes
from bench.errors import BadInput

SCRIPTS = CONF.parent / "examples/scripts"
_EXAMPLE = "python -m bench check -- torchrun --nproc-per-node 2 train.py --its-arguments"
DEFAULT_RANKS = 2


@dataclass(frozen=True)
class CheckConfig:
    """How a script is checked. A check's record keeps this as its `config`."""

    ranks: int | None = key(
        None, "processes that run the script; by default the line's number, or 2", least=2, most=MAX_RANKS
    )
    steps: int = key(30, "updates, after which the script is stopped", least=1, most=10**6)
    device: str = key(
        "auto",
        "auto takes the GPUs if each rank can have one, and else simulates them",
        choices=("auto", "cpu", "cuda", "simulated"),
    )
    twin_args: str = key("", 'added to the twin\'s arguments, such as "--world-size 1"')
    expect: Any = key(None, "causes that are intended, such as [shared_randomness]")
    timeout: float = key(300.0, "seconds without an update that end the check", least=1, most=10**6)
    network: bool = key(False, "let the script reach other machines and servers, to download and to upload")
    in_place: bool = key(False, "where the kernel allows no sandbox, run the script on the real files")
    out: str | None = key(None, "the record's folder; by default under runs/")
    label: str | None = key(None, "your own name for the check")

    @property
    def expected_causes(self) -> tuple[str, ...]:
        return causes_in(self.expect)


def read_check(settings: Sequence[str], script: Sequence[str]) -> CheckConfig:
    """Return the checked settings, and refuse a `script`, the words after `--`, that cannot be started."""
    values, strays = read_keys(CheckConfig, settings, "check")
    config = CheckConfig(**values)
    if strays or not script:
        raise BadInput(
            f"The script and its arguments, or its whole launch line, go after --, as in: {_EXAMPLE}"
        )
    validate_causes(config.expected_causes)
    try:
        shlex.split(config.twin_args)
    except ValueError as error:
        raise BadInput(f"twin_args={config.twin_args} has an open quote. Write it as for a shell.") from error
    read_line(script)
    return config
