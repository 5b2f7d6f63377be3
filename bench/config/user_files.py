"""A user's own config files, made readable to Hydra however they were saved."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.config.counts import yaml_in_digits
from bench.errors import BadInput

MAX_FILE_BYTES = 2**20


@contextmanager
def plain_copy(config_dir: Path | None, groups: tuple[str, ...]) -> Iterator[Path | None]:
    """The folder's YAML files as plain UTF-8. Behind a byte-order mark, Hydra misses `# @package`."""
    if config_dir is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        for pattern in (f"{group}/*.{ending}" for group in groups for ending in ("yml", "yaml")):
            for path in config_dir.glob(pattern):
                copy = Path(scratch, path.relative_to(config_dir)).with_suffix(".yaml")
                copy.parent.mkdir(exist_ok=True)
                # Hydra reads `# @package` only on the first line, and an experiment is always global.
                lines = sorted(_text(path).splitlines(), key=lambda line: not line.startswith("# @package"))
                if copy.parent.name == "experiment" and not "".join(lines[:1]).startswith("# @package"):
                    lines.insert(0, "# @package _global_")
                text = "\n".join(lines) + "\n"
                package = "" if text.startswith("# @package _global_") else f"{copy.parent.name}."
                copy.write_text(yaml_in_digits(text, package), "utf-8")
        yield Path(scratch)


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(
                f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Move it out of the config folder."
            )
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Mend it, or move it away.") from error
    try:
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
