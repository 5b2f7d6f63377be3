"""`topk` and `local_sgd` in a user's own loop, against programs that share no code with them."""

import json
import os
import subprocess
import sys

import method_loops
import pytest
from support import ROOT, exhaustive, run_command


def test_they_train_the_plain_programs_model_resume_to_the_same_bits_and_refuse_misuse(tmp_path):
    command = [sys.executable, method_loops.__file__, tmp_path]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=600)
    for rank in range(method_loops.RANKS):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        for name in method_loops.METHODS:
            ours = seen[name]["ours"]
            assert ours == pytest.approx(seen[name]["plain"], abs=1e-12), name
            assert [*seen[name]["resumed"], seen[name]["replaced"], seen[name]["skipped"]] == [ours] * 4, name
            assert seen[name]["watched"] == ("approximate" if name == "topk" else "unchecked")
        assert seen["local_sgd"]["ours"] == pytest.approx(seen["averager"], abs=1e-12)
        errors = seen["errors"]
        assert "outside no_sync()" in errors["no_sync"]
        assert "not the optimizer with which topk began" in errors["new optimizer"]
        assert "Use bfloat16" in errors["scaler"]
        assert "already trains under topk" in errors["again"]
        assert ("save and load on every rank" in (errors["another rank's"] or "")) == (rank > 0)
        assert errors["an average"] is None


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        exhaustive("backend=topk", "approximate"),
        exhaustive("backend=local_sgd backend.period=2", "unchecked"),
    ],
)
def test_a_run_gives_them_to_a_scripts_ddp(tmp_path, keys, verdict):
    script = ROOT / "examples/scripts/resnet18.py"
    _, printed = run_command(*keys.split(), "steps=4", "out=run", "--", str(script), cwd=tmp_path)
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert (record["status"], record["verdict"]) == ("ok", verdict), printed


@pytest.mark.exhaustive
def test_check_says_that_it_cannot_judge_them(tmp_path):
    source = (ROOT / "examples/two_lines.py").read_text()
    assert '"bucketed"' in source
    (tmp_path / "train.py").write_text(source.replace('"bucketed"', '"local_sgd"'))
    _, printed = run_command("check", "out=run", "--", "train.py", cwd=tmp_path)
    assert json.loads((tmp_path / "run/run.json").read_text())["verdict"] == "unchecked", printed
    assert "trains under local_sgd" in printed
