"""What an answer holds. All of it is plain data, which `dataclasses.asdict` makes ready for JSON."""

from dataclasses import dataclass, field
from enum import StrEnum


class Culprit(StrEnum):
    """What holds a step back."""

    STRAGGLER = "straggler"
    DATA = "data"  # the loader, and whatever else a script does between its passes
    EXCHANGE = "exchange"
    NOTHING = "nothing"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Bottleneck:
    """What holds the present config back."""

    culprit: Culprit
    text: str
    share: float | None = None  # of the mean step


@dataclass(frozen=True)
class Gain:
    """One config's sustained speed over another's, on the same layout."""

    times: float
    over: str
    launches: int  # of the side that has fewer
    is_clear: bool  # it is beyond the noise of the repeats, or else of the steps


@dataclass(frozen=True)
class ScriptEdit:
    """Some code, and where in the script it belongs."""

    where: str
    code: tuple[str, ...]

    def filled(self, **values: object) -> "ScriptEdit":
        """Return a template with its fields filled in."""
        return ScriptEdit(self.where.format(**values), tuple(line.format(**values) for line in self.code))


@dataclass(frozen=True)
class Advice:
    """Something to change, or the finding that nothing need be."""

    text: str
    settings: str | None = None  # the overrides of the run that had the change
    gain: Gain | None = None
    is_lossy: bool = False
    edits: list[ScriptEdit] = field(default_factory=list)
    command: str | None = None  # that would measure it


@dataclass(frozen=True)
class Scalability:
    """The present config's efficiency, by the number of ranks."""

    text: str
    kind: str | None = None  # weak or strong
    efficiency: dict[int, float] = field(default_factory=dict)
    command: str | None = None  # that would measure it


@dataclass(frozen=True)
class WorkloadAnswer:
    """The answer for one workload, on its largest layout whose speed can be used."""

    workload: str
    present: str  # the config that it starts from
    ranks: int
    origin: str
    scaling: Scalability
    bottleneck: Bottleneck
    advice: list[Advice]
