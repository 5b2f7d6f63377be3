import pytest

from bench.system import environment


@pytest.mark.parametrize(
    ("cpuinfo", "name"),
    [
        ("cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n", "AMD EPYC (family 25, model 1)"),
        ("cpu family\t: 26\nmodel\t\t: 2\nmodel name\t: AMD EPYC\n", "AMD EPYC (family 26, model 2)"),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n", "aarch64 (implementer 0x41, part 0xd0c)"),
        ("", "aarch64"),
    ],
)
def test_generations_of_a_cpu_that_share_a_name_are_other_hardware(cpuinfo, name, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert environment.cpu_name(f"processor\t: 0\n{cpuinfo}\nprocessor\t: 1\n") == name
