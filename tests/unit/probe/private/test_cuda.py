"""torch's private names for GPUs exist. Only the tests marked `gpu` can show what they do."""

import sys

from bench.probe.private import cuda


def test_the_modules_that_index_devices_are_listed():
    public = ("cuda", "accelerator")
    names = [f"torch.{package}{part}" for package in public for part in ("", ".memory", ".random")]
    having = {module for module in map(sys.modules.get, names) if hasattr(module, cuda.DEVICE_INDEX)}
    assert having == set(cuda.modules_that_index_devices())
