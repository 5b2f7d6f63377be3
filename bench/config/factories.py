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
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.config.schema import REPLACEABLE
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
        module, name = self._module_and_name()
        try:
            found = attrgetter(name)(module)
        except AttributeError:
            own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
            where = getattr(module, "__file__", None) or module.__name__
            options = ", ".join(own) or "none"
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
        path = getattr(self._module_and_name()[0], "__file__", None)
        return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path and Path(path).is_file() else None

    def _module_and_name(self) -> tuple[ModuleType, str]:
        """Import the module or the file, and return it with the name in it."""
        place, _, name = self.spec.rpartition(":" if ":" in self.spec else ".")
        if not (place and name) or name == "py":
            raise BadInput(f"{self} names no function. Write module:name, or path/to/file.py:name.")
        if place.endswith(".py"):
            path = Path(place).expanduser().resolve()
            place = path.stem
            if not path.is_file():
                raise BadInput(f"{self}: there is no file {path}. Give its path from the current folder.")
            if place in sys.modules and Path(getattr(sys.modules[place], "__file__", "")).resolve() != path:
                raise BadInput(f"{self}: another module is called {place}. Rename the file.")
            if str(path.parent) not in sys.path:
                sys.path.insert(0, str(path.parent))
        importlib.invalidate_caches()
        fix = "Mend that, start in its folder, or set PYTHONPATH"
        with user_code_errors(f"{self} cannot be imported", fix):
            return importlib.import_module(place), name


def factory_of(group: str, section: Any, built_in: bool) -> Factory | None:
    """Return the factory or hook that a group's config names, if any. A `built_in` option may name none."""
    given = [key for key in ("factory", "hook", "args", "lossy") if getattr(section, key, None)]
    is_replaced = f"{group}={section.name}" in REPLACEABLE and {"factory", "hook"} & set(given)
    if given and built_in and not is_replaced:
        setting = f"{group}.{given[0]}={as_typed(getattr(section, given[0]))}"
        raise BadInput(f"{setting} would have no effect on {group}={section.name}. Use {group}=custom.")
    key = "hook" if "hook" in given else "factory"
    return Factory(f"{group}.{key}", getattr(section, key), section.args) if key in given else None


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
