"""Process groups, and torch's data-parallel wrappers other than FSDP."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# A model lists in this attribute the names of the tensors that DDP is to leave alone.
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"
# The namespace in `torch.ops` of the collectives that DTensors use.
FUNCTIONAL_COLLECTIVES = "_c10d_functional"
# The extension through which symbols are found in the very MPI that torch was built with.
EXTENSION_PATH = torch._C.__file__


def communication_hooks(wrapper: DistributedDataParallel) -> list[Any]:
    """Return the wrapper's communication hooks, each as a pair of the hook and its state."""
    return wrapper._comm_hooks


def default_store() -> dist.Store:
    """Return the store in which the default process group met."""
    return dist.distributed_c10d._get_default_store()


def collectives_begun(left_out: str | None = None) -> dict[str, int]:
    """Return how many operations this rank has begun in each process group, by the group's name.

    Groups with the description `left_out` are not counted.
    """
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # not every backend counts
            if group.group_desc != left_out:
                counts[str(name)] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def is_replicated(module: nn.Module) -> bool:
    """Return whether `replicate` has applied DDP to the module in place."""
    from torch.distributed._composable import _get_registry

    return "replicate" in (_get_registry(module) or ())


def process_groups() -> list[dist.ProcessGroup]:
    """Return the groups that this rank is in, in the order in which they were made."""
    return list(dist.distributed_c10d._world.pg_names)
