"""Gather in gpu-kit/ what a machine with no network lacks, beyond torch and the usual scientific packages."""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from bench.errors import BadInput, RunFailure
from bench.parallel.byteps.builder import BYTEPS

_MOST_BYTES = 40e6
# The machine has these, and what torch itself needs.
_USUAL = {"torch", "torchvision", "filelock", "jinja2", "numpy", "scipy", "pandas", "matplotlib", "pillow"}
_FOR_THE_TESTS = ("pytest", "pytest-xdist", "hypothesis")
# DeepSpeed and Hydra's parser install as pure Python, but are published only as source.
_WITHOUT_A_WHEEL = ("deepspeed==0.20.*", "antlr4-python3-runtime==4.9.3")
_FOR_DEEPSPEED = ("einops", "hjson", "msgpack", "py-cpuinfo", "pydantic", "tqdm")


def build_kit(root: Path, python: str, machine: str) -> None:
    """Write gpu-kit/ for a machine with this version of Python and this architecture."""
    kit = root / "gpu-kit"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _download(Path(scratch), _requirements(root), python, machine)
        except (subprocess.CalledProcessError, BadInput) as error:
            raise RunFailure(f"no kit was made. {error}") from error
        size = sum(path.stat().st_size for path in Path(scratch).rglob("*"))
        if size > _MOST_BYTES:
            raise RunFailure(f"the kit would have {size / 1e6:.0f} MB, and may have {_MOST_BYTES / 1e6:.0f}.")
        shutil.rmtree(kit, ignore_errors=True)
        shutil.copytree(scratch, kit)
    kit.chmod(0o755)
    print(f"gpu-kit/ has {size / 1e6:.1f} MB. Copy it with this checkout, and there run: gpu-kit/run")


def _requirements(root: Path) -> dict[str, str]:
    """Return the lines of pyproject.toml that the kit must bring, by their package's name."""
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    needed, for_development = (
        {re.split(r"[^\w-]", line)[0]: line for line in lines}
        for lines in (project["dependencies"], project["optional-dependencies"]["dev"])
    )
    needed |= {name: for_development[name] for name in _FOR_THE_TESTS}
    return {name: line for name, line in needed.items() if name not in _USUAL}


def _download(folder: Path, needed: dict[str, str], python: str, machine: str) -> None:
    def pip(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)

    tags = (f"--platform=manylinux{version}_{machine}" for version in ("_2_28", "_2_17", "2014"))
    download = ("download", "--only-binary=:all:", f"--python-version={python}", *tags)
    wheels = folder / "wheels"
    pip("wheel", "--no-deps", f"--wheel-dir={wheels}", *_WITHOUT_A_WHEEL)
    pip(*download, f"--dest={wheels}", "--no-deps", needed.pop("seaborn"))  # it needs only the usual ones
    pip(*download, f"--dest={wheels}", f"--find-links={wheels}", *needed.values(), *_FOR_DEEPSPEED)
    pip(*download, f"--dest={folder / 'pip'}", "pip")
    (folder / BYTEPS.release.file_name).write_bytes(BYTEPS.downloaded())
    (folder / "python").write_text(f"{python}\n")
    shutil.copy(Path(__file__).with_name("run"), folder)
