"""Ordered sums are plain sums in every bit, and every transport's operations finish by themselves."""

import json
import os
import subprocess
import sys

from support import ROOT


def results_of(case, ranks, folder):
    command = [sys.executable, ROOT / "tests/fixtures/summing.py", folder, case, str(ranks)]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def test_ordered_sums_are_plain_sums_on_any_layout_and_in_any_size_and_type(tmp_path):
    assert results_of("sums", 4, tmp_path) == [[]] * 4
