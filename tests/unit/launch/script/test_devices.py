"""Which GPUs `check` takes. test_gpu_checks.py has real GPUs."""

import pytest

from bench.launch.script import devices
from bench.system.gpus import Gpu


@pytest.mark.parametrize(
    ("device", "present", "taken"), [("auto", 2, 0), ("auto", 4, 3), ("cuda", 2, 1), ("cuda", 3, 3)]
)
def test_ranks_share_a_gpu_only_when_asked_to(monkeypatch, device, present, taken):
    monkeypatch.setattr(devices, "visible_gpus", lambda: [Gpu(str(n), "a GPU") for n in range(present)])
    chosen = devices.choose_devices(device, ranks=3)
    assert len(chosen.gpus) == taken
    assert ["took the CPU" in note and "2 GPUs" in note for note in chosen.notes] == ([] if taken else [True])
