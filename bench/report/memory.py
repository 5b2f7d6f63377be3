"""Memory beside speed and bytes sent, and each against what the algorithm needs."""

from dataclasses import fields
from statistics import median

from bench.records import Memory, Record
from bench.report.runs import Repeats
from bench.report.table import Format, Row

_HELD = [field.name for field in fields(Memory) if field.name != "peak"]


def format_mb(megabytes: float) -> str:
    return f"{megabytes:,.0f}" if megabytes >= 100 else f"{megabytes:.3g}"


_COLUMNS = [*_HELD, "held", "needed", "peak", "sent", "to send"]
FORMATS: dict[str, Format] = {f"{name} MB": format_mb for name in _COLUMNS}


def figures(record: Record) -> dict[str, float | None]:
    """In bytes: the most that any rank has of each kind of memory, and what all send in a step."""
    found: dict[str, float | None] = dict.fromkeys(_COLUMNS)
    if record.memory and record.memory_needed:
        found |= {name: max(getattr(rank, name) for rank in record.memory) for name in _HELD}
        found |= {"held": max(map(_held, record.memory)), "needed": _held(record.memory_needed)}
        found["peak"] = max((rank.peak for rank in record.memory if rank.peak is not None), default=None)
    if record.basis and record.basis.bytes_sent is not None:
        found |= {"sent": record.basis.bytes_sent, "to send": record.basis.bytes_needed}
    return found


def cells(variant: Repeats, *columns: str) -> Row:
    """Medians over the launches."""
    launches = [figures(run.record) for run in variant.runs]
    known = {name: [n / 1e6 for f in launches if (n := f[name]) is not None] for name in columns or _COLUMNS}
    return {f"{name} MB": median(values) if values else None for name, values in known.items()}


def describe(record: Record) -> dict[str, str]:
    """The summary's lines."""
    mb = {name: format_mb(value / 1e6) for name, value in figures(record).items() if value is not None}
    lines = {}
    if "held" in mb:
        parts = ", ".join(f"{name} {mb[name]}" for name in _HELD)
        peak = f"; {mb['peak']} at the peak" if "peak" in mb else ""
        lines["memory"] = f"{mb['held']} MB a rank ({parts}), where {mb['needed']} is needed{peak}"
    if "sent" in mb and record.basis and record.basis.bytes_needed:
        lines["sent"] = f"{mb['sent']} MB a step by all ranks, where {mb['to send']} is needed"
    return lines


def _held(memory: Memory) -> int:
    return memory.parameters + memory.gradients + memory.optimizer
