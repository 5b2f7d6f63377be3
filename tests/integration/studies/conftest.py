from types import SimpleNamespace

import pytest

from bench.cli import execute


@pytest.fixture
def outcome(monkeypatch):
    """What the last study that the command ran concluded, with its figures as numbers."""
    last, conclude = SimpleNamespace(), execute.conclude

    def conclude_and_keep(name, runs, folder):
        found = conclude(name, runs, folder)
        last.runs, last.tables, last.claims = runs, found.tables, found.claims
        last.holding = [bool(claim.holds) for claim in found.claims]
        return found

    monkeypatch.setattr(execute, "conclude", conclude_and_keep)
    return last
