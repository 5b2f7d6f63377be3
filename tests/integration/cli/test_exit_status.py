"""What a run, a sweep and `bench.load` exit with when something was not checked."""

import json

import pytest
from support import run_command

import bench
from bench.errors import Exit, most_serious

NOISY = """
import numpy as np
import torch


class NoiseAfterWarmUp(torch.nn.Linear):
    passes = 0

    def forward(self, images):
        self.passes += 1
        noise = np.random.default_rng().normal(size=784) * (self.passes > 8)
        return super().forward(images.flatten(1) + torch.tensor(noise).float())


def build():
    return NoiseAfterWarmUp(784, 10)
"""
LINE = "model=custom model.factory=noisy.py:build steps=12 nodes=1 dataset.test_samples=0"


def test_a_run_that_could_not_be_checked_exits_5_unless_no_check_was_asked_for(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    status, printed = run_command("-m", "check=auto,none", *LINE.split(), "out=out", cwd=tmp_path)
    assert status == 5, printed
    assert [bench.load(folder).exit_status for folder in sorted(tmp_path.glob("out/00*"))] == [5, 0]


@pytest.mark.parametrize(("statuses", "worst"), [([0, 5], 5), ([5, 3], 3), ([5, 1], 1), ([4, 5], 4), ([], 0)])
def test_a_lack_of_checks_hides_nothing_more_serious(statuses, worst):
    assert most_serious(map(Exit, statuses)) == worst


def test_identical_runs_that_end_in_other_weights_count_as_different(launches, tmp_path):
    last = launches("sweep", [100, 100])
    assert bench.load(tmp_path / "sweep").exit_status == 0
    record = json.loads((last / "run.json").read_text())
    (last / "run.json").write_text(json.dumps(record | {"weights_sha256": "0" * 64}))
    assert bench.load(tmp_path / "sweep").exit_status == 3
