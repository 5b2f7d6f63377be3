"""What the kit runs, most important first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    # Python's arguments. {out} is a folder for its records.
    command: str
    most_seconds: float
    is_timed: bool = False  # so that it must have the machine to itself


def cases(on_gpu, lanes):
    """`lanes` is the number of cases that run side by side."""
    settings = f"device={'cuda' if on_gpu else 'cpu'} timeout=90 out={{out}}"
    # ImageNet's images; on the CPU, only enough to show that the kit works.
    size = "batch_size=64 dataset.args.side=224" if on_gpu else "batch_size=8 dataset.args.side=32"
    one_rank = (
        f"nodes=1 transport={'nccl' if on_gpu else 'gloo'} lr=0.001 {size} dataset=custom "
        "dataset.factory=benchmarks.kit.data:Resident dataset.classes=1000"
    )
    pytest = (
        "-m pytest -m gpu -v -rsfE --tb=short -p no:cacheprovider --basetemp={out} "
        f"-p xdist.plugin -n {lanes if lanes > 1 else 0}"
    )
    return [
        Case("sweep", f"-m bench -m backend=serial,allreduce,ddp,byteps {settings}", 240),
        Case("tests", f"{pytest} tests/integration/test_gpu.py", 300),
        Case("script_tests", f"{pytest} tests/integration/test_gpu_checks.py", 300),
        Case("faults", f"-m bench experiment=faults dataset.test_samples=0 {settings}", 300),
        Case("equivalence", f"-m bench --config-dir benchmarks/kit experiment=correct {settings}", 300),
        Case(
            "models",
            f"-m bench -m model=resnet18,resnet50,vgg16 steps={24 if on_gpu else 6} {one_rank} {settings}",
            120,
            is_timed=True,
        ),
        Case(
            "costs",
            f"-m benchmarks.kit.costs model=resnet18 steps={140 if on_gpu else 16} {one_rank} {settings}",
            180,
            is_timed=True,
        ),
    ]
