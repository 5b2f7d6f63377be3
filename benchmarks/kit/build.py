"""`make gpu-kit`: what a machine with no network lacks, beyond torch and the usual scientific packages."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from bench.errors import BadInput
from bench.parallel.byteps import source
from benchmarks import ROOT

MOST_BYTES = 40e6
# With what torch itself needs.
_USUAL = {"torch", "torchvision", "filelock", "jinja2", "numpy", "scipy", "pandas", "matplotlib", "pillow"}
_NEEDS_ONLY_THE_USUAL = {"seaborn"}
_FOR_THE_TESTS = {"pytest", "pytest-xdist", "hypothesis"}
# DeepSpeed and Hydra's parser install as pure Python, but are published only as source.
_WITHOUT_A_WHEEL = ("deepspeed==0.20.*", "antlr4-python3-runtime==4.9.3")
_FOR_DEEPSPEED = ("einops", "hjson", "msgpack", "py-cpuinfo", "pydantic", "tqdm")


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed, for_development = (
        {re.match(r"[\w-]+", line)[0]: line for line in lines}
        for lines in (project["dependencies"], project["optional-dependencies"]["dev"])
    )
    needed |= {name: for_development[name] for name in _FOR_THE_TESTS}
    return {name: line for name, line in needed.items() if name not in _USUAL}


def build(folder, python, machine):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)

    tags = (f"--platform=manylinux{version}_{machine}" for version in ("_2_28", "_2_17", "2014"))
    download = ("download", "--only-binary=:all:", f"--python-version={python}", *tags)
    wheels, needed = folder / "wheels", requirements()
    pip("wheel", "--no-deps", f"--wheel-dir={wheels}", *_WITHOUT_A_WHEEL)
    pip(
        *download,
        f"--dest={wheels}",
        "--no-deps",
        *(needed.pop(name) for name in sorted(_NEEDS_ONLY_THE_USUAL)),
    )
    pip(*download, f"--dest={wheels}", f"--find-links={wheels}", *needed.values(), *_FOR_DEEPSPEED)
    pip(*download, f"--dest={folder / 'pip'}", "pip")
    (folder / source.RELEASE.file_name).write_bytes(source.downloaded(source.RELEASE))
    (folder / "python").write_text(f"{python}\n")
    shutil.copy(Path(__file__).with_name("run"), folder)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kit.build", description=__doc__)
    parser.add_argument(
        "--python", default="3.12", choices=("3.11", "3.12", "3.13"), help="the other machine's"
    )
    parser.add_argument("--machine", default=platform.machine(), help="what uname -m prints there")
    options, kit = parser.parse_args(), ROOT / "gpu-kit"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            build(Path(scratch), options.python, options.machine)
        except (subprocess.CalledProcessError, BadInput) as error:
            sys.exit(f"error: no kit was made. {error}")
        if (size := sum(path.stat().st_size for path in Path(scratch).rglob("*"))) > MOST_BYTES:
            sys.exit(f"error: the kit would have {size / 1e6:.0f} MB, and may have {MOST_BYTES / 1e6:.0f}.")
        shutil.rmtree(kit, ignore_errors=True)
        shutil.copytree(scratch, kit)
    kit.chmod(0o755)
    print(f"gpu-kit/ has {size / 1e6:.1f} MB. Copy it with this checkout, and there run: gpu-kit/run")


if __name__ == "__main__":
    main()
