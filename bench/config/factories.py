"""Imports and calls the user's own code, which the config names as `module:name` or `path/file.py:name`.

Whatever that code raises is bad input, and the message points at the user's line and not into a library.
"""

import hashlib
import importlib
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from bench.errors import BadInput, as_typed, format_error

_INSTALLED = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
# A frame in one of these is not the user's. The last stands for names such as <frozen importlib>.
_LIBRARY_PATHS = (*_INSTALLED, f"{Path(__file__).parents[1]}/", "<")


@dataclass(frozen=True)
class Factory:
    """A function or class of the user's, with the keyword arguments that the config gives it."""

    key: str  # such as model.factory
    spec: str  # such as my_models:build
    args: dict[str, Any] | None = None

    def __str__(self) -> str:
        return f"{self.key}={self.spec}"

    def __call__(self, *given: Any, **offered: Any) -> Any:
        """Call it with `given`, with `args`, and with those of `offered` that it takes and `args` lacks."""
        function = self.imported()
        named = {key: value for key, value in offered.items() if self.takes(key)}
        with user_code_errors(f"{self} failed", f"Mend that, or {self.key.partition('.')[0]}.args"):
            return function(*given, **named | (self.args or {}))

    def takes(self, name: str) -> bool:
        return name in self.parameters or any(p.kind == p.VAR_KEYWORD for p in self.parameters.values())

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.imported()).parameters

    def imported(self) -> Any:
        """Import and return the function or class itself."""
        place, name = self._parts()
        if not (place and name) or name == "py":
            raise BadInput(f"{self} names no function. Write module:name, or path/to/file.py:name.")
        if place.endswith(".py"):
            place = self._module_of(Path(place).expanduser().resolve())
        importlib.invalidate_caches()
        fix = "Mend that, start in its folder, or set PYTHONPATH"
        with user_code_errors(f"{self} cannot be imported", fix):
            module = importlib.import_module(place)
        try:
            found = reduce(getattr, name.split("."), module)
        except AttributeError:
            defined = [n for n, value in vars(module).items() if getattr(value, "__module__", None) == place]
            where = getattr(module, "__file__", None) or place
            options = ", ".join(defined) or "none"
            raise BadInput(f"{self}: {where} has no {name}. Use one of: {options}.") from None
        if not callable(found):
            raise BadInput(f"{self} is {kind_of(found)}, which cannot be called. Name a function or a class.")
        return found

    def wrong(self, result: object, wanted: str) -> BadInput:
        """Return the error for a call that gave `result`, and not what `wanted` describes."""
        where = ""
        with suppress(OSError, TypeError):
            function = inspect.unwrap(self.imported())
            where = f" ({inspect.getfile(function)}, line {inspect.getsourcelines(function)[1]})"
        return BadInput(f"{self}{where} returned {kind_of(result)}. It must return {wanted}.")

    def sha256(self) -> str | None:
        """Return the hash of the module's file, by which records tell two versions apart."""
        self.imported()
        place = self._parts()[0]
        path = getattr(sys.modules[Path(place).stem if place.endswith(".py") else place], "__file__", None)
        return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path and Path(path).is_file() else None

    def _parts(self) -> tuple[str, str]:
        """Return the module or file, and the name in it."""
        return self.spec.rpartition(":" if ":" in self.spec else ".")[::2]

    def _module_of(self, path: Path) -> str:
        """Make a file importable, and return its module's name."""
        if not path.is_file():
            raise BadInput(f"{self}: there is no file {path}. Give its path from the current folder.")
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        loaded = sys.modules.get(path.stem)
        if loaded and Path(getattr(loaded, "__file__", "")).resolve() != path:
            raise BadInput(f"{self}: another module is called {path.stem}. Rename the file.")
        return path.stem


def factory_of(group: str, section: Any, built_in: bool) -> Factory | None:
    """Return the factory or hook that a group's config names, if any. A `built_in` option may name none."""
    given = {key: value for key in ("factory", "hook", "args") if (value := getattr(section, key, None))}
    if given and built_in:
        key, value = next(iter(given.items()))
        raise BadInput(
            f"{group}.{key}={as_typed(value)} would have no effect on {group}={section.name}. Use "
            f"{group}=custom."
        )
    key = "hook" if "hook" in given else "factory"
    return Factory(f"{group}.{key}", given[key], section.args) if key in given else None


@contextmanager
def user_code_errors(what: str, fix: str) -> Iterator[None]:
    """Turn whatever the block raises into `BadInput`, with the last line of the user's code that it ran."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        where = ""
        for frame in traceback.extract_tb(error.__traceback__):
            if not frame.filename.startswith(_LIBRARY_PATHS):
                where = f" at {frame.filename}, line {frame.lineno}"
        if isinstance(error, SyntaxError):
            where = f" at {error.filename}, line {error.lineno}"
        raise BadInput(f"{what}{where}: {format_error(error).rstrip('.')}. {fix}.") from error


def kind_of(value: object) -> str:
    """Describe a value by its type, for a message."""
    if value is None:
        return "None"
    if isinstance(value, type):
        return f"the class {value.__name__} itself"
    return f"an object of type {type(value).__name__}"
