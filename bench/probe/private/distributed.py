"""Process groups, and torch's data-parallel wrappers other than FSDP."""

from contextlib import suppress

import torch.distributed as dist
from torch import nn


def default_store() -> dist.Store:
    """Return the store in which the default process group met."""
    return dist.distributed_c10d._get_default_store()


def collectives_begun() -> dict[str, int]:
    """Return how many collectives this rank has begun in each process group, by the group's name."""
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # not every backend counts
            counts[str(name)] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def is_replicated(module: nn.Module) -> bool:
    """Return whether `replicate` has applied DDP to the module in place."""
    from torch.distributed._composable import _get_registry

    return "replicate" in (_get_registry(module) or ())
