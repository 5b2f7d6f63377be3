"""`bench.check`, and the result that it returns."""

import os
from pathlib import Path

import pytest
from reporting import a_check, save

import bench
from bench.records import Cause

SCRIPT = """
import os, sys, torch
assert (sys.argv[1:], os.getcwd()) == (["a b", "--lr=1"], os.environ["FOLDER"])
assert sys.path[0] == os.getcwd() and "/only/the/callers" not in sys.path
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, data = torch.optim.SGD(model.parameters(), 0.1), torch.arange(64.0).view(16, 4).sin()
for x in torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        ((), {}, "The script and its arguments"),
        ((Path("missing.py"),), {}, "There is no script missing.py"),
        (("-m", "train"), {"ranks": 1}, "ranks=1"),
        (("-m", "train"), {"rank": 2}, "Did you mean ranks"),
        (("-m", "train"), {"expect": ["nothing"]}, "nothing"),
        (("-m", "train"), {"twin_args": ["--gpus", 1]}, "twin_args='--gpus 1'"),
        (("-m", "train"), {"out": Path("taken")}, "already holds"),
    ],
)
def test_check_raises_for_bad_input(tmp_path, monkeypatch, script, settings, message):
    save(tmp_path, taken=a_check())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bench.BadInput, match=message):
        bench.check(*script, **settings)


def test_check_runs_a_script_as_the_command_does_even_beside_a_bench_py(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "bench.py").write_text("raise SystemExit('the wrong bench')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("/only/the/callers")
    monkeypatch.setenv("FOLDER", os.fspath(tmp_path))
    settings = {"steps": 2, "expect": [Cause.SHARED_RANDOMNESS], "label": "a, b", "in_place": True}
    result = bench.check(Path("train.py"), "a b", "--lr=1", **settings)
    assert (result.verdict, result.exit_status, bool(result)) == ("different", 3, False), str(result)
    # The mean of two ranks' sums is half of one process's sum.
    assert (result.finding.step, result.steps["step"][0]) == (0, 0)
    assert result.steps["error"][0] == pytest.approx(0.5, abs=1e-5)
    assert result.finding.message in repr(result)
    assert capsys.readouterr().err.endswith(f"{result}\n")
    assert bench.load(result.folder).checks["label"].tolist() == ["a, b"]
