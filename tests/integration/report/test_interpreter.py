"""What only a new interpreter shows: what is imported, and a locale without UTF-8."""

import os
import subprocess
import sys

import pytest
from support import ROOT, lockstep


def test_a_checks_summary_needs_no_heavy_import():
    code = "import sys, bench.report.checks; print({'pandas', 'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_a_report_needs_no_torch(tmp_path):
    released = ROOT / "tests/fixtures/records/1a064ee/different"
    result = lockstep("report", released, cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert (result.returncode, "torch" in result.stderr) == (0, False)


@pytest.mark.exhaustive
def test_a_label_survives_an_ascii_locale(launches, tmp_path):
    launches("a", [1], label="Zoë")
    launches("b", [1])
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"label: Zo\xeb in A" in lockstep("compare", "a", "b", cwd=tmp_path, env=plain).stdout
    assert lockstep("report", "a", cwd=tmp_path, env=plain).returncode == 0
    assert "Zoë" in (tmp_path / "report/runs.md").read_text("utf-8")
