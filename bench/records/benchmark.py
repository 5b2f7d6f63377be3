"""benchmark.json holds what one part of a benchmark measured: every round's value of each figure."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bench.records.files import write_atomically
from bench.records.formats import Format, as_json

BENCHMARK = "benchmark.json"
_FORMAT = Format()
_COUNT = "count"


@dataclass(frozen=True)
class Figure:
    """A quantity that was measured once in each round. It stands for the median of its values.

    It may have one target, `at_most` or `at_least`. The first release did not store the targets.
    """

    what: str
    values: Sequence[float]
    form: str = ".2f"  # the format spec with which it is printed
    at_most: float | None = None
    at_least: float | None = None

    @classmethod
    def counting(cls, what: str, truths: Iterable[bool], **target: float) -> Self:
        """Return a figure that counts the trials that came out true. Its target is a share of them."""
        return cls(what, [int(truth) for truth in truths], _COUNT, **target)

    @property
    def is_count(self) -> bool:
        return self.form == _COUNT


@dataclass(frozen=True)
class BenchmarkRecord:
    """The figures of one part, with what their benchmark is about and the machine that measured them."""

    about: str
    environment: dict[str, Any]
    figures: Sequence[Figure]

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = _FORMAT.migrate(json.loads(path.read_bytes()), path)
        return cls(fields["about"], fields["environment"], [Figure(**one) for one in fields["figures"]])

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, as_json(dataclasses.asdict(self), _FORMAT))


def read_benchmarks(folder: Path) -> list[BenchmarkRecord]:
    """Return the records of a study's parts in their order, or else the one in the folder itself."""
    paths = sorted(folder.glob(f"[0-9][0-9][0-9]_*/{BENCHMARK}")) or folder.glob(BENCHMARK)
    return [BenchmarkRecord.read(path) for path in paths]
