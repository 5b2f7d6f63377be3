"""A finished run, as tables and plots see it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bench.records import Record, read_steps


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Record
    # The overrides that tell it from the others of its sweep.
    varied: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return " ".join(self.varied) or str(self.record.config["label"] or self["backend"])

    @property
    def steps(self) -> pd.DataFrame:
        return read_steps(self.folder)

    def __getitem__(self, key: str) -> Any:
        """A config value by its dotted key. A group, such as `backend`, gives the option's name."""
        value: Any = self.record.config
        for part in key.split("."):
            value = value[part]
        return value["name"] if isinstance(value, dict) else value
