"""The docs' `console` blocks print what they show, but for the numbers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, exhaustive

# Each of these launches many times.
SLOW = "tutorial", "loss-looks-wrong", "accept-a-cluster", "choose-a-backend", "try-a-method"
PAGES = [
    exhaustive(page) if page.stem in SLOW else page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if "```console" in page.read_text()
]


def without_numbers(text):
    text = re.sub(r"\d[\d,.]*\d|\d", "0", " ".join(text.split()))
    return text.replace(" [0, 0]", "")  # launches may happen to agree


def shows(printed, shown):
    """Each line in its turn. Three dots stand for any text."""
    parts = [part for line in shown.splitlines() for part in line.split("...")]
    return bool(re.search(".*?".join(re.escape(without_numbers(p)) for p in parts), without_numbers(printed)))


def test_only_numbers_spaces_and_dots_are_free():
    printed = "loss 1,002.5 ms\nmore\nverdict identical"
    assert shows(printed, "loss   3 ms\n...\nverdict ...")
    assert not shows(printed, "verdict different")
    assert not shows(printed, "verdict identical\nloss 3 ms")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_commands_run_in_turn(page, tmp_path):
    text = page.read_text()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name, content in re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", text, re.S | re.M):
        (tmp_path / name).write_text(content)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for block in re.findall(r"^```console\n(.*?)^```", text, re.S | re.M):
        for entry in re.split(r"^\$ (?!echo)", block.replace("\\\n", ""), flags=re.M)[1:]:
            command, _, shown = entry.partition("\n")
            shown, _, status = shown.partition("$ echo $?\n")
            result = subprocess.run(
                command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True
            )
            assert result.returncode == int(status or 0), result.stderr
            assert shows(result.stdout, shown), result.stdout
