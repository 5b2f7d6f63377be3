"""Writes the ninja file by which a library's Python extensions are compiled against torch.

This file's hash is part of every build's name: any change to it outdates all cached builds.
"""

import shlex
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import ninja
import torch

_TORCH = Path(torch.__file__).parent


class Rules:
    """The ninja file of a source tree. All paths in it are relative to that tree."""

    def __init__(self, tree: Path, compiler: Sequence[str], file: TextIO) -> None:
        self.tree = tree
        self._writer: Any = ninja.Writer(file, width=10_000)  # type: ignore[arg-type]  # its stubs are wrong
        self._writer.rule("compile", f"{_escaped(compiler)} $flags -c $in -o $out")
        self._writer.rule("link", f"{_escaped(compiler)} -shared $in -o $out $flags -lpthread -lrt")

    def sources(self, *patterns: str) -> list[Path]:
        return [path.relative_to(self.tree) for each in patterns for path in sorted(self.tree.glob(each))]

    def objects(self, group: str, sources: Sequence[Path], flags: Sequence[str]) -> list[str]:
        """Compile each source by itself. One that is compiled in two ways needs another `group` for each."""
        outputs = [f"objects/{group}/{source}.o" for source in sources]
        for source, output in zip(sources, outputs, strict=True):
            self._writer.build(output, "compile", str(source), variables={"flags": _escaped(flags)})
        return outputs

    def joined(self, name: str, sources: Sequence[Path], flags: Sequence[str]) -> list[str]:
        """Compile the sources as one file, so that the headers which they share are read only once."""
        whole = Path(f"{name}.cc")
        (self.tree / whole).write_text("".join(f'#include "{source}"\n' for source in sources), "utf-8")
        return self.objects("joined", [whole], flags)

    def extension(self, module: str, objects: Sequence[str], flags: Sequence[str]) -> None:
        """Link a Python extension. `module` is its path without the suffix."""
        output = module + sysconfig.get_config_var("EXT_SUFFIX")
        self._writer.build(output, "link", list(objects), variables={"flags": _escaped(flags)})


def python_headers() -> Path:
    return Path(sysconfig.get_path("include"))


def torch_headers() -> list[Path]:
    return [_TORCH / "include", _TORCH / "include/torch/csrc/api/include"]


def abi_flag() -> str:
    """Return the flag that gives strings and lists the layout that they have in torch."""
    return f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"


def torch_libraries() -> list[str]:
    """Return the linker's flags. With no rpath, one build serves every environment that has this torch."""
    return [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]


def _escaped(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")
