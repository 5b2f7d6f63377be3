"""A process group's timeout, and the names that torch gives to new groups."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def timeout_of(group: dist.ProcessGroup, device_type: str) -> timedelta:
    """Return how long the group's collectives on that type of device wait for another rank."""
    backend: Any = group._get_backend(torch.device(device_type))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each backend.
    timeout: timedelta = getattr(backend, "wrapped_pg", backend).options._timeout
    return timeout


def skip_group_names(count: int) -> None:
    """Leave out so many of the numbers by which torch names new groups, and their keys in the store."""
    dist.distributed_c10d._world.group_count += count
