"""What tells apart the runs of one model in one study, as the overrides that a user would type."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.config.command import overrides_for
from bench.report.runs import Run, group_by, varying_keys

_IN_OTHER_COLUMNS = ("backend", "backend.stage", "backend.shard", "model", "nodes", "label", "launcher")


class Settings:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._words = {
            run.folder: [w for w in overrides_for(run.fields) if w.partition("=")[0] not in _IN_OTHER_COLUMNS]
            for run in runs
        }
        self._variables: dict[Path, list[str]] = {}
        for alike in group_by(runs, lambda run: run.command):
            self._variables |= _tuning_variables(alike)
            for folder, words in _contents(alike):
                self._words[folder] += [*self._variables[folder], *words]
        self._shared = {_family(group[0]): self._common(group) for group in group_by(runs, _family)}

    def shared(self) -> list[tuple[str, str, str]]:
        """Each study and model, with what all their runs have, if anything."""
        return [(*family, " ".join(words)) for family, words in self._shared.items() if words]

    def of(self, run: Run) -> str:
        """Its own, beyond those."""
        return " ".join(word for word in self._words[run.folder] if word not in self._shared[_family(run)])

    def of_groups(self, groups: Sequence[Sequence[Run]]) -> list[str]:
        """What each group's runs have in common. Of several groups, without what all of them have."""
        everywhere = self._common([run for runs in groups for run in runs]) if len(groups) > 1 else []
        return [" ".join(word for word in self._common(runs) if word not in everywhere) for runs in groups]

    def variables(self, run: Run) -> str:
        """To put before its command."""
        return "".join(f"{word} " for word in self._variables[run.folder])

    def _common(self, runs: Sequence[Run]) -> list[str]:
        first, *others = (self._words[run.folder] for run in runs)
        return [word for word in first if all(word in words for words in others)]


def _family(run: Run) -> tuple[str, str]:
    return run.study, run["model"]


def _tuning_variables(runs: Sequence[Run]) -> dict[Path, list[str]]:
    """Those that differ between runs with one command."""
    given = {run.folder: run.record.environment["settings"] for run in runs}
    names = varying_keys(list(given.values()))
    return {
        folder: [f"{name}={shlex.quote(values[name])}" for name in names if name in values]
        for folder, values in given.items()
    }


def _contents(runs: Sequence[Run]) -> Iterator[tuple[Path, list[str]]]:
    """Likewise the data, the user's code and the like, which a command only names."""
    keys = varying_keys([run.inputs for run in runs], "backend.settings")
    for run in runs:
        yield run.folder, [f"({key} {str(run.inputs.get(key))[:8]})" for key in keys]
