"""Unit tests mirror bench/, and start no process."""

import os
import subprocess

import pytest


@pytest.fixture(autouse=True)
def starts_no_process(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("This test starts a process, so it belongs in tests/integration/.")

    monkeypatch.setattr(os, "fork", refuse)
    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
