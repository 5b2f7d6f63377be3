"""Which GPUs `check` takes. test_gpu_checks.py has real GPUs, or simulated ones."""

import pytest

from bench.errors import BadInput
from bench.launch.script import devices
from bench.simulator import COUNT_VARIABLE, GPU_NAME
from bench.system.gpus import Gpu


@pytest.fixture
def choose(monkeypatch):
    """Chooses for three ranks, on a machine with so many GPUs, where the simulator may have an obstacle."""

    def choose(device, present, obstacle=None, name="a GPU"):
        def prepare():
            if obstacle:
                raise BadInput(obstacle)
            return {"LD_PRELOAD": "the runtime"}

        monkeypatch.setattr(devices, "prepare", prepare)
        monkeypatch.setattr(devices, "visible_gpus", lambda: [Gpu(str(n), name) for n in range(present)])
        return devices.choose_devices(device, ranks=3)

    return choose


@pytest.mark.parametrize(
    ("device", "present", "kind", "taken"),
    [
        ("auto", 0, "simulated", 3),
        ("auto", 2, "simulated", 3),
        ("auto", 4, "cuda", 3),
        ("simulated", 4, "simulated", 3),
        ("cuda", 2, "cuda", 1),
        ("cuda", 3, "cuda", 3),
        ("cpu", 3, "cpu", 0),
    ],
)
def test_ranks_share_a_gpu_only_when_asked_to(choose, device, present, kind, taken):
    chosen = choose(device, present)
    assert (chosen.kind, len(chosen.gpus)) == (kind, taken)


def test_a_note_says_why_real_gpus_go_unused(choose):
    (note,) = choose("auto", 2).notes
    assert "took simulated GPUs" in note
    assert "can use 2 GPUs" in note
    assert not choose("auto", 0).notes


def test_without_the_simulator_auto_takes_the_cpu_and_the_rest_is_refused(choose):
    chosen = choose("auto", 0, obstacle="Install a compiler.")
    assert chosen.kind == "cpu"
    assert chosen.notes == ["device=auto took the CPU: torch finds no GPU. Install a compiler."]
    with pytest.raises(BadInput, match=r"Install a compiler\. Or use device=cpu"):
        choose("simulated", 0, obstacle="Install a compiler.")


def test_a_twin_gets_as_many_simulated_gpus_as_it_is_to_see_but_one_real_gpu(choose, tmp_path):
    simulated = choose("simulated", 0)
    variables = simulated.variables(simulated.count(ranks=1, wanted=3), tmp_path)
    assert (variables[COUNT_VARIABLE], variables["CUDA_VISIBLE_DEVICES"]) == ("3", "0,1,2")
    assert choose("cuda", 3).count(ranks=1, wanted=3) == 1


def test_gpus_that_the_launcher_itself_has_from_the_simulator_are_called_simulated(choose):
    assert choose("cuda", 3, name=GPU_NAME).kind == "simulated"
