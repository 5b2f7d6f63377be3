"""What one process saw of one step. It is gathered on every step, so it is small and cheap."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

from bench.records import Finding


class Stage(StrEnum):
    """In the order in which a step can go wrong."""

    WEIGHTS = "weights"
    BUFFERS = "buffers"
    DATA = "data"
    LOCAL = "local gradient"
    EXCHANGE = "exchange"
    UPDATE = "update"


class Drawn(NamedTuple):
    rank: int
    indices: list[int]
    seed: int
    random_state: int


@dataclass
class Evidence:
    step: int
    epoch: int
    weights: list[int | None] = field(default_factory=list)
    buffers_before: list[int | None] = field(default_factory=list)
    weights_as_built: list[int | None] | None = None  # at step 0
    buffers_in_forward: list[int | None] | None = None
    # Their names before the step and in its forward pass, unless those are the names last given.
    buffer_names: tuple[list[str], list[str]] | None = None
    drawn: list[Drawn] = field(default_factory=list)
    uses_randomness: bool = False
    # For each trainable tensor: whether it had a gradient, the checksum of what was put into the
    # exchange, and the norms of its micro-batches and of its residuals, each added up.
    used: list[bool] = field(default_factory=list)
    local_sums: list[float] = field(default_factory=list)
    local_norms: list[float] = field(default_factory=list)
    residual_norms: list[float] = field(default_factory=list)
    delivered: list[int | None] = field(default_factory=list)
    delivered_sums: list[float] = field(default_factory=list)
    # Where the rates depend on them: the unweighted micro-batches' squared norms, added up, and the mean's.
    local_squares: list[float] = field(default_factory=list)
    delivered_squares: list[float] = field(default_factory=list)
    bytes_sent: int | None = None
    rates: list[float] = field(default_factory=list)
    # Stages that could not be checked, each with the reason.
    doubts: dict[str, str] = field(default_factory=dict)
    # From the replay.
    findings: dict[Stage, Finding] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"findings": {stage: vars(finding) for stage, finding in self.findings.items()}}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields["drawn"] = [Drawn(*drawn) for drawn in fields["drawn"]]
        fields["findings"] = {
            Stage(stage): Finding.from_json(found) for stage, found in fields["findings"].items()
        }
        return cls(**fields)
