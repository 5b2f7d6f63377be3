"""The kit runs these cases, the most important first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KitCase:
    name: str
    command: str  # Python's arguments, in which {out} is a folder for the records
    most_seconds: float
    is_timed: bool = False  # so it must have the machine to itself


def cases(on_gpu: bool, lanes: int) -> list[KitCase]:
    """Return the cases for a machine on which `lanes` of them run side by side."""
    settings = f"device={'cuda' if on_gpu else 'cpu'} timeout=90 out={{out}}"
    # A GPU gets images of ImageNet's size, and the CPU only enough to show that the kit works.
    if on_gpu:
        size, model_steps, cost_steps = "transport=nccl batch_size=64 dataset.args.side=224", 24, 140
    else:
        size, model_steps, cost_steps = "transport=gloo batch_size=8 dataset.args.side=32", 6, 16
    resident = (
        f"lr=0.001 {size} dataset=custom dataset.factory=bench.studies.kit.costs:Resident "
        f"dataset.classes=1000 {settings}"
    )
    one_rank = f"nodes=1 {resident}"
    pytest = (
        "-m pytest -m gpu -v -rsfE --tb=short -p no:cacheprovider --basetemp={out} "
        f"-p xdist.plugin -n {lanes if lanes > 1 else 0}"
    )
    models = f"-m bench -m model=resnet18,resnet50,vgg16 steps={model_steps} {one_rank}"
    costs = f"-m bench.studies.kit.costs model=resnet18 steps={cost_steps} {one_rank}"
    parallelized = f"-m bench.studies.kit.parallelized model=resnet18 steps={2 * model_steps} {resident}"
    return [
        KitCase("sweep", f"-m bench -m backend=serial,allreduce,ddp,byteps {settings}", 240),
        KitCase("tests", f"{pytest} tests/integration/test_gpu.py", 300),
        KitCase("script_tests", f"{pytest} tests/integration/test_gpu_checks.py", 300),
        KitCase("parallelize_tests", f"{pytest} tests/integration/test_gpu_parallelize.py", 300),
        KitCase("faults", f"-m bench experiment=faults dataset.test_samples=0 {settings}", 300),
        KitCase("equivalence", f"-m bench --config-dir bench/studies/kit experiment=correct {settings}", 300),
        KitCase("models", models, 120, is_timed=True),
        KitCase("parallelize", parallelized, 120, is_timed=True),
        KitCase("costs", costs, 180, is_timed=True),
    ]
