"""A user's config files, made readable to Hydra however they were saved, and for whichever release."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench.config.counts import counts_as_ints
from bench.config.schema import GROUPS
from bench.errors import BadInput
from bench.records import read_text
from bench.records.aliases import apply_aliases, with_current_references

MAX_FILE_BYTES = 2**20
_GLOBAL = "_global_"


@contextmanager
def plain_copy(config_dir: Path | None) -> Iterator[Path | None]:
    """The folder's YAML files in UTF-8, with the present keys, and with `# @package` where Hydra looks."""
    if config_dir is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        for pattern in (f"{group}/*.{suffix}" for group in GROUPS for suffix in ("yml", "yaml")):
            for path in config_dir.glob(pattern):
                copy = Path(scratch, path.relative_to(config_dir)).with_suffix(".yaml")
                copy.parent.mkdir(exist_ok=True)
                copy.write_text(text := with_current_references(_read(path)), "utf-8")
                _normalize(copy, text)
        yield Path(scratch)


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(
                f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Move it out of the config folder."
            )
        return read_text(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Mend it, or move it away.") from error
    except UnicodeError as error:
        raise BadInput(f"Cannot read {path}: {error}. Save it as UTF-8, or move it away.") from error


def _normalize(copy: Path, text: str) -> None:
    group = copy.parent.name
    package = _GLOBAL if group == "experiment" else group
    if header := re.search(r"^# @package +(?!_group_)(\S+)", text, re.MULTILINE):
        package = header[1]
    try:
        content: Any = OmegaConf.to_container(OmegaConf.load(copy))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError):
        return  # Hydra says what is wrong with it, and only if it is used
    config = content if package == _GLOBAL else {package: content}
    apply_aliases(config)
    config = counts_as_ints("", config)
    if package != _GLOBAL:
        content = config.pop(package)
        if config:  # keys that have left this group, which only a global file can set
            _write(copy.parents[1] / f"moved/{group}_{copy.name}", _GLOBAL, config)
            content["defaults"] = [*content.get("defaults", []), f"/moved/{group}_{copy.stem}"]
    _write(copy, package, config if package == _GLOBAL else content)


def _write(path: Path, package: str, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"# @package {package}\n{OmegaConf.to_yaml(content)}", "utf-8")
