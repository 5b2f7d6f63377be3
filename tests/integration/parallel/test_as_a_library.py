"""The backends serve a loop that is not ours."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.quick
def test_a_plain_loop_crosses_the_barrier_and_ends_in_the_bits_of_ddp(tmp_path):
    command = [sys.executable, ROOT / "tests/fixtures/library_loop.py", tmp_path]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    for rank in (0, 1):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results["bucketed"] == results["ddp"]
        were_crossed, are_crossed = zip(*results["states"], strict=True)
        assert [step for step, is_crossed in enumerate(are_crossed) if is_crossed] == [2, 3, 4, 6, 7, 8]
        assert were_crossed == (False, *are_crossed[:-1])
        assert not [name for name in results["modules"] if name.startswith(("bench.harness", "bench.launch"))]
