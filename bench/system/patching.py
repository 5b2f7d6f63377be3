"""Wrapping a library's function, for the rest of the life of a worker or a checked script."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

Wrapper = Callable[..., Any]


def around(owner: object, name: str, *aliases: object) -> Callable[[Wrapper], Wrapper]:
    """The decorated function takes the original first. `aliases` are modules that have imported the name."""

    def install(wrapper: Wrapper) -> Wrapper:
        original = getattr(owner, name)

        @wraps(original)
        def wrapped(*arguments: Any, **named: Any) -> Any:
            return wrapper(original, *arguments, **named)

        for holder in (owner, *aliases):
            setattr(holder, name, wrapped)
        return wrapper

    return install


def change_arguments(owner: object, name: str, *aliases: object, **changes: Callable[[Any], Any]) -> None:
    """Pass each named argument of a function, or its default, through a function of ours."""
    signature = inspect.signature(getattr(owner, name))

    @around(owner, name, *aliases)
    def _(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = signature.bind(*arguments, **named)
        given.apply_defaults()
        for key in changes.keys() & given.arguments.keys():
            given.arguments[key] = changes[key](given.arguments[key])
        return original(*given.args, **given.kwargs)
