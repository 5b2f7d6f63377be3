"""An optimizer may be handed a closure, as under Lightning. Its last backward pass is then still to come."""

from collections.abc import Callable
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def after_closure(action: Callable[[], None], arguments: tuple[Any, ...], named: dict[str, Any]) -> Arguments:
    """For a step's pre-hook: call `action` now, or after each call of the closure if there is one."""

    def followed(closure: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            loss = closure(*arguments, **named)
            action()
            return loss

        return call

    if callable(named.get("closure")):
        return arguments, named | {"closure": followed(named["closure"])}
    if len(arguments) > 1 and callable(arguments[1]):
        return (arguments[0], followed(arguments[1]), *arguments[2:]), named
    action()
    return arguments, named
