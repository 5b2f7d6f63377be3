"""Pointing a torch optimizer, however it was made, at other tensors, or at only some of its own."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer


def retargeted(optimizer: Optimizer, targets: Mapping[Tensor, Tensor]) -> Optimizer:
    """A like optimizer that updates `targets[p]` in place of each p, and leaves out the other parameters.

    It has the same groups, even those that are left empty. It keeps the state only of a p that stays.
    """
    other = object.__new__(type(optimizer))
    # Not by `copy.copy`, for which an optimizer gives up all but its defaults, groups and state.
    vars(other).update(vars(optimizer))
    other.param_groups = [
        group | {"params": [targets[p] for p in group["params"] if p in targets]}
        for group in optimizer.param_groups
    ]
    other.state = optimizer.state.copy()
    for parameter in [p for p in other.state if targets.get(p) is not p]:
        del other.state[parameter]
    return other


@contextmanager
def restricted(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Iterator[None]:
    kept, whole = set(map(id, parameters)), [(group, group["params"]) for group in optimizer.param_groups]
    for group, members in whole:
        group["params"] = [parameter for parameter in members if id(parameter) in kept]
    yield
    for group, members in whole:
        group["params"] = members
