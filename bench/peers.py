"""Bookkeeping between a run's processes, on the default gloo group, which no backend uses.

It is JSON and plain tensors: nothing that arrives is unpickled.
"""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather_json(value: Any) -> list[Any]:
    """Every process's value, on every process."""
    encoded = bytearray(json.dumps(value, separators=(",", ":")).encode())
    sizes = gather_rows(torch.tensor([len(encoded)])).view(-1).tolist()
    rows = gather_rows(torch.frombuffer(encoded.ljust(max(sizes)), dtype=torch.uint8))
    return [json.loads(row.tobytes()) for row in rows.numpy()]


def gather_rows(row: Tensor) -> Tensor:
    """Every process's vector, stacked, on every process."""
    rows = row.new_empty(dist.get_world_size(), len(row))
    dist.all_gather(list(rows), row)
    return rows


def trade_rows(rows: Tensor) -> Tensor:
    """Send row r to process r. Returns what each process sent to this one."""
    received = torch.empty_like(rows)
    dist.all_to_all_single(received, rows)
    return received
