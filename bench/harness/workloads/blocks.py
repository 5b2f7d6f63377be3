"""A model's blocks: the parts that are gathered, or compiled, one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import jit, nn


def find_blocks(model: nn.Module) -> tuple[str, ...]:
    """The members of its outermost `ModuleList`s and `Sequential`s, unless they share a parameter."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_self_contained(block: nn.Module) -> bool:
        own = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(own) and all(uses[parameter] == count for parameter, count in own.items())

    def within(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
            takes_hooks = (
                not isinstance(child, jit.ScriptModule) and type(child).forward is not nn.Module.forward
            )
            if is_listed and takes_hooks and is_self_contained(child):
                yield prefix + name
            else:
                yield from within(child, f"{prefix}{name}.")

    return tuple(within(model, ""))
