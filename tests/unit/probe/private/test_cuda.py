"""torch's private names for GPUs exist. Only the tests marked `gpu` can show what they do."""

import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.probe.private import cuda
from bench.system.patching import patched


def test_the_modules_that_index_devices_are_listed():
    public = ("cuda", "accelerator")
    names = [f"torch.{package}{part}" for package in public for part in ("", ".memory", ".random")]
    having = {module for module in map(sys.modules.get, names) if hasattr(module, cuda.DEVICE_INDEX)}
    assert having == set(cuda.modules_that_index_devices())


def test_choosing_a_kernel_for_attention_goes_through_the_switch():
    kept_on = patched(*cuda.ALLOW_PLAIN_ATTENTION, lambda original, _: original(True))
    with kept_on, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert torch.backends.cuda.math_sdp_enabled()
