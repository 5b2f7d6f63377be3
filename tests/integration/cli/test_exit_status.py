"""What a run, a sweep and `bench.load` exit with when something was not checked."""

import json

from support import run_command

import bench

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


def test_identical_runs_that_end_in_other_weights_count_as_different(launches, tmp_path):
    last = launches("sweep", [100, 100])
    assert bench.load(tmp_path / "sweep").exit_status == 0
    record = json.loads((last / "run.json").read_text())
    (last / "run.json").write_text(json.dumps(record | {"weights_sha256": "0" * 64}))
    assert bench.load(tmp_path / "sweep").exit_status == 3
