"""Whose fault a failure is, from real tracebacks through our own wrappers."""

import signal
import traceback
from types import SimpleNamespace

import pytest
import torch

from bench.launch.check import blame
from bench.probe.stand_ins.float32 import Float32
from bench.simulator import GAP
from bench.system.patching import patched
from bench.verify.twin import layout


def log_of(action):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        action()
    return "earlier output\n" + "".join(traceback.format_exception(caught.value))


def under_our_mode(action):
    with Float32():
        action()


def through_wrapper(wrapper, original):
    owner = SimpleNamespace(function=original)
    patched(owner, "function", wrapper)
    owner.function(1)


def our_slip():
    layout.RowLayout.joined(None)


def wrapped_by_a_library():
    try:
        our_slip()
    except Exception as error:
        raise RuntimeError("Failed to import a module") from error


@pytest.mark.parametrize(
    ("action", "is_ours"),
    [
        (lambda: 1 / 0, False),
        (lambda: under_our_mode(lambda: torch.ones(2) + torch.ones(3)), False),
        (lambda: under_our_mode(lambda: torch.nn.functional.dropout(torch.ones(2), p=2)), False),
        (lambda: through_wrapper(lambda original, x: original(x), lambda x: x / 0), False),
        (lambda: through_wrapper(lambda original: original(), abs), True),
        (our_slip, True),
        (wrapped_by_a_library, True),
    ],
)
def test_an_error_is_ours_only_if_it_arose_in_our_code(action, is_ours):
    reason = blame.fault_of_ours("rank0", log_of(action), 1, "cpu")
    assert (blame.FAULT_OF_OURS in (reason or "")) == is_ours


def test_an_error_in_a_loaders_worker_is_judged_by_the_workers_own_traceback():
    def log(action):
        outer = log_of(lambda: 1 / 0).rpartition("ZeroDivisionError")[0]
        inner = log_of(action).partition("\n")[2]
        return f"{outer}TypeError: Caught TypeError in DataLoader worker process 0.\nOriginal {inner}"

    reasons = [blame.fault_of_ours("rank0", log(action), 1, "cpu") for action in (our_slip, lambda: [][0])]
    assert ("verify/twin/layout.py:" in reasons[0], reasons[1]) == (True, None)


def raising(error):
    def action():
        raise error

    return log_of(action)


@pytest.mark.parametrize(
    ("error", "device", "said"),
    [
        (
            RuntimeError(f"CUDA error: {GAP} graphs.\nMore of torch's."),
            "simulated",
            f"{GAP} graphs. That is a gap",
        ),
        (RuntimeError("Triton needs a driver"), "simulated", "device=cpu"),
        (RuntimeError("Expected a CUDA tensor"), "cpu", "device=simulated"),
        (
            RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"),
            "simulated",
            None,
        ),
        (RuntimeError("Triton needs a driver"), "cuda", None),
        (NameError("name 'gpu' is not defined"), "cpu", None),
        (ModuleNotFoundError("No module named 'triton'"), "simulated", None),
    ],
)
def test_what_a_stand_in_cannot_do_is_not_held_against_the_script(error, device, said):
    reason = blame.fault_of_ours("rank0", raising(error), 1, device)
    assert said in reason if said else reason is None


def test_a_crash_without_a_traceback_is_the_simulators_only_on_simulated_gpus():
    reasons = [blame.fault_of_ours("rank0", "", -signal.SIGSEGV, device) for device in ("simulated", "cuda")]
    assert list(map(bool, reasons)) == [True, False]


def test_an_error_in_the_launcher_keeps_its_traceback_out_of_the_message(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        _ = 1 / 0
    reason = blame.in_launcher(caught.value, tmp_path / "logs")
    assert ("ZeroDivisionError" in reason, "Traceback" in reason) == (True, False)
    assert "test_blame.py" in (tmp_path / "logs/launcher.log").read_text()
