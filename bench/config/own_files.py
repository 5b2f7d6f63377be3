"""Makes the user's own config files fit for Hydra, in a temporary copy.

Hydra reads only UTF-8 files named .yaml. And a primary config, which `--config-name` names, takes the place
of conf/config.yaml, so its copy is given the schema and the groups that it does not mention.
"""

import io
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench.config import hydra_keys, settings
from bench.config.fields import TYPES
from bench.config.schema import CONF, GROUPS, REPLACEABLE
from bench.errors import BadInput
from bench.records.files import text_of

PRIMARY = "config"  # the name of ours, and of most people's own
_GLOBAL = "_global_"  # Hydra's package for a file that may set any key
_SELF = "_self_"
_SUFFIXES = ("yml", "yaml")


@dataclass(frozen=True)
class ReadableCopy:
    """Where the user's files are, if there are any, and the name of their primary config among them."""

    folder: Path | None = None
    own_primary: str | None = None

    @property
    def primary(self) -> str:
        return self.own_primary or PRIMARY

    @property
    def search_path(self) -> list[Path]:
        """The folders for Hydra, which looks for the primary config only in the first."""
        return [self.folder, CONF] if self.folder else [CONF]


def config_file(folder: Path, name: str) -> Path | None:
    """Return the file of a config's name, which may have its suffix or not."""
    candidates = (folder / f"{_without_suffix(name)}.{suffix}" for suffix in reversed(_SUFFIXES))
    return next((path for path in candidates if path.is_file()), None)


@contextmanager
def readable_copy(config_dir: Path | None, config_name: str | None = None) -> Iterator[ReadableCopy]:
    """Copy the files of the groups, and any primary config with all that it includes."""
    if config_dir is None:
        yield ReadableCopy()
        return
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        folder = Path(scratch)
        for group, suffix in itertools.product(GROUPS, _SUFFIXES):
            for path in config_dir.glob(f"{group}/*.{suffix}"):
                is_replaceable = f"{group}={path.stem}" in REPLACEABLE
                if config_file(CONF / group, path.stem) and not is_replaceable:  # It keeps its meaning.
                    continue
                text = text_of(path, str(path), most_mib=1)
                package, content = _read(text, _GLOBAL if group == "experiment" else group)
                # Hydra says what is wrong with a file, and only if it is used.
                copy = text if content is None else _as_yaml(package, content)
                _write(folder / group / f"{path.stem}.yaml", copy)
        if config_name:
            yield ReadableCopy(folder, _copy_config(config_dir, config_name, folder, is_primary=True))
        else:
            shutil.copy(CONF / f"{PRIMARY}.yaml", folder)
            yield ReadableCopy(folder)


def _copy_config(config_dir: Path, name: str, folder: Path, is_primary: bool = False) -> str:
    """Copy a config that is no option of our groups, and those that it includes. Return the copy's name."""
    name = _without_suffix(name).lstrip("/")
    path = config_file(config_dir, name)
    if ".." in Path(name).parts:
        raise BadInput(f"The config {name} is outside {config_dir}. Move it into that folder.")
    if path is None:  # Hydra has it, or says that it is missing
        return name
    if is_primary:  # at the top, from where the groups are found
        name = Path(name).name
    copy = folder / f"{name}.yaml"
    if copy.exists():
        return name
    text = text_of(path, str(path), most_mib=1)
    _write(copy, text)
    package, content = _read(text, ".".join(Path(name).parts[:-1]) or _GLOBAL)
    if not (isinstance(content, dict) and isinstance(content.get("defaults", []), list)):
        return name
    entries: list[Any] = []
    for entry in content.pop("defaults", []):
        if isinstance(entry, dict) and len(entry) == 1:
            ((key, option),) = entry.items()
            group = _group_of(entry)
            if group.startswith("hydra/"):
                hydra_keys.refuse_unless_honoured(group, str(option))
            elif group in GROUPS and not (is_primary or _is_override(entry)):
                key = f"override /{group}"  # since the primary config has chosen already
            elif group not in GROUPS and isinstance(option, str):
                _copy_config(config_dir, f"{group}/{option}", folder)
            entries.append({key: option})
        elif isinstance(entry, str) and entry != _SELF:
            included = _copy_config(config_dir, entry, folder)
            is_own = included != name and (folder / f"{included}.yaml").exists()
            if is_own or included not in (PRIMARY, "schema"):  # ours are always included
                entries.append(entry)
        else:
            entries.append(entry)
    _write(copy, _as_yaml(package, {"defaults": _defaults_list(entries, is_primary)} | content))
    return name


def _defaults_list(entries: list[Any], is_primary: bool) -> list[Any]:
    """Return a whole defaults list, in which a later entry wins. A primary gets the groups that it lacks."""
    overrides = [entry for entry in entries if _is_override(entry)]
    own = [entry for entry in entries if entry not in overrides]
    if _SELF not in own:
        own.append(_SELF)
    if not is_primary:
        return own + overrides
    chosen = {_group_of(entry) for entry in own if isinstance(entry, dict)}
    ours = yaml.safe_load((CONF / f"{PRIMARY}.yaml").read_text())["defaults"]
    usual = [entry for entry in ours if isinstance(entry, dict) and _group_of(entry) not in chosen]
    experiment = [entry for entry in usual if "experiment" in entry]  # it wins over the file, as over ours
    return ["schema", *(entry for entry in usual if entry not in experiment), *own, *experiment, *overrides]


def _is_override(entry: object) -> bool:
    return isinstance(entry, dict) and any(str(key).startswith("override ") for key in entry)


def _group_of(entry: dict[Any, Any]) -> str:
    """Return the group in an entry of a defaults list, such as `override /backend: ddp`."""
    return re.sub(r"^(?:(?:override|optional) +)*/?|@.*", "", str(next(iter(entry), "")))


def _read(text: str, usual_package: str) -> tuple[str, Any]:
    """Return a file's package, and its content with whole numbers as integers, or None if it is no YAML."""
    header = re.search(r"^# @package +(?!_group_)(\S+)", text, re.MULTILINE)
    package = header[1] if header else usual_package
    try:
        content = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError):
        return package, None
    return package, settings.counts_as_ints("" if package == _GLOBAL else package, content, TYPES)


def _as_yaml(package: str, content: Any) -> str:
    """Return a file's text with `# @package` on top, where Hydra looks."""
    return f"# @package {package}\n{OmegaConf.to_yaml(content)}"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def _without_suffix(name: str) -> str:
    return re.sub(r"\.ya?ml$", "", name)
