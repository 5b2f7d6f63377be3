"""What needs a GPU, real or simulated, and BytePS's CUDA build, which needs only the toolkit's headers."""

import importlib.util
import os
import signal
import subprocess
import sys

import pytest
import torch
from gpu_marks import DEVICE, choose, chosen, enough_gpus, needs, real_only  # noqa: F401 (a fixture)
from support import LOSSLESS, LOSSY, ROOT, SHARDED, at, run_command, when_rank_reaches

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.prepare import prepare
from bench.launch.run import execute
from bench.parallel.byteps import builder
from bench.parallel.byteps.toolchain import find_cuda
from bench.records import RECORD, read_record

SHARED = "device=cuda transport=gloo steps=8"
WRAPPERS = ["byteps_optimizer", "byteps_ddp"]
EXAMPLE = ROOT / "examples/language_model.py"
TOUCHES_CUDA = """
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE = torch.ones((), device=DEVICE)

def model():
    return torch.nn.Linear(4, 2, device=DEVICE)

def data():
    inputs = torch.randn(64, 4, device=DEVICE)
    return torch.utils.data.TensorDataset(inputs, torch.randint(2, [64], device=DEVICE))

def loss():
    return lambda output, target: torch.nn.functional.cross_entropy(output * SCALE, target)
"""


def cuda_build():
    try:
        find_cuda()
    except BadInput as lack:
        pytest.skip(str(lack))
    return builder.ensure_built(build=builder.Build(cuda=True))


def wrappers_build():
    if DEVICE == "simulated":
        pytest.skip("BytePS's CUDA build needs the toolkit, which a test on simulated GPUs must do without")
    return cuda_build()


def assert_crossing_is_serial(train, line, backend):
    record = train(f"{line} backend={backend} backend.cross_barrier=true").record
    assert (record.verdict, record.cross_barrier.steps) == ("identical", 5)
    assert record.weights_sha256 == train(f"{line} backend=serial transport=gloo").record.weights_sha256


@pytest.mark.cuda_build
def test_byteps_compiles_and_links_against_cuda_and_nccl():
    folder = cuda_build()
    # Every symbol is bound at once, so one that is missing fails the import.
    script = (
        "import os, sys, torch; sys.setdlopenflags(os.RTLD_NOW); from byteps.torch import c_lib;"
        "print(*dir(c_lib), open('/proc/self/maps').read())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    assert "byteps_torch_push_pull_async_torch_cuda_FloatTensor" in printed
    (library,) = folder.glob("byteps/torch/c_lib*.so")
    assert all(
        name in library.read_bytes() for name in (b"libnccl.so.2", b"libcudart.so", b"ncclReduceScatter")
    )


@needs(1)
@pytest.mark.parametrize("model", ["convnet", choose("branchnet"), "resnet18"])
def test_two_ranks_on_one_gpu_give_the_same_bits_under_every_lossless_backend(train, model):
    backends = ["serial", *(backend for backend in LOSSLESS if backend not in WRAPPERS)]
    # A step that crosses the barrier adds up the norm in another order.
    lines = [
        f"{name} backend.cross_barrier=false" if name in ("bucketed", "byteps") else name for name in backends
    ]
    runs = [train(f"{SHARED} model={model} clip=0.1 backend={line}") for line in lines]
    assert {run.record.verdict for run in runs} == {"identical"}
    assert len({run.record.weights_sha256 for run in runs}) == 1
    assert runs[1].record.environment["device"] == DEVICE
    assert runs[1].record.step_seconds > 0


@needs(1)
@pytest.mark.parametrize("device", [choose("cuda"), "cpu"])
def test_the_users_code_may_touch_cuda_when_it_is_imported_or_called(tmp_path, device):
    (tmp_path / "mine.py").write_text(TOUCHES_CUDA)
    line = "model=custom model.factory=mine.py:model dataset=custom dataset.factory=mine.py:data loss=custom"
    line += f" loss.factory=mine.py:loss steps=4 device={device} out=out -m backend=ddp,allreduce"
    status, printed = run_command(*line.split(), cwd=tmp_path)
    assert (status, printed.count(" identical ")) == (0, 2), printed
    first, second = (read_record(path.parent) for path in tmp_path.glob(f"out/*/{RECORD}"))
    assert first.weights_sha256 == second.weights_sha256


@needs(1)
@pytest.mark.parametrize("autocast", ["none", "bfloat16"])
def test_attention_gives_the_same_bits_every_time(train, autocast):
    line = (
        f"model=custom model.factory={EXAMPLE}:Transformer dataset=custom dataset.factory={EXAMPLE}:passages"
    )
    line += (
        f" model.args.context=512 dataset.args.context=512 batch_size=2 autocast={autocast} check=every_step"
    )
    record = train(f"{SHARED} {line}").record
    assert (record.verdict, [note for note in record.notes if "kernel" in note]) == ("identical", [])


@needs(1)
@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        choose(backend, layout)
        if layout == "nodes=2" and backend in ("fsdp", SHARDED[3])
        else (backend, layout)
        for backend in SHARDED
        for layout in ("nodes=1 transport=nccl", "nodes=2")
    ],
)
def test_a_sharded_model_has_the_serial_bits_and_its_memory_is_counted(train, backend, layout):
    if "deepspeed" in backend and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    line = f"{SHARED} model=transformer dataset=text optimizer=adamw {layout}"
    sharded, serial = train(f"{line} backend={backend}").record, train(f"{line} backend=serial").record
    assert (sharded.verdict, sharded.weights_sha256) == ("identical", serial.weights_sha256)
    assert sharded.memory[0].peak > sharded.memory[0].parameters + sharded.memory[0].optimizer


@needs(1)
@real_only("the kernels that torch.compile makes")
@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_compiled_kernels_in_float16_raise_no_alarm(train, backend):
    line = f"model=transformer dataset=text nodes=1 compile=true autocast=float16 backend={backend}"
    assert train(f"device=cuda steps=12 timeout=200 {line}").record.verdict == "equivalent"


@chosen
@needs(1)
def test_one_wrong_bit_between_replayed_steps_is_caught(train):
    def flip_a_bit(gradients, _):
        element = gradients[4].view(torch.int32)[0, 0]
        element.bitwise_xor_(torch.ones_like(element))

    inject = at(5, [1], flip_a_bit)
    finding = train(f"{SHARED} nodes=3", inject=inject).record.finding
    assert (finding.cause, finding.step, finding.rank) == ("corrupt_gradient", 5, 1)


@needs(1)
def test_powersgd_runs_on_the_cpu_of_a_machine_with_a_gpu(train):
    assert train("device=cpu backend=ddp_powersgd steps=5").record.verdict == "approximate"


@needs(1)
def test_doctor_trains_on_the_gpu(tmp_path):
    status, printed = run_command("doctor", cwd=tmp_path)
    assert (status, "CUDA rank" in printed, "over nccl ran their kernels" in printed) == (0, True, True), (
        printed
    )


@chosen
@needs(1)
@pytest.mark.parametrize("backend", LOSSY)
def test_lossy_backends_keep_their_bounds(train, backend):
    assert train(f"{SHARED} backend={backend}").record.verdict == "approximate"


@needs(1)
@pytest.mark.parametrize("backend", ["allreduce", "bucketed", choose("ddp"), "byteps"])
def test_one_rank_runs_over_nccl(train, backend):
    record = train(
        f"gpus=1 steps=8 model=branchnet backend={backend} pin_memory=true loader_workers=1"
    ).record
    assert (record.verdict, record.environment["transport"]) == ("identical", "nccl")


@needs(1)
@pytest.mark.parametrize(
    "line",
    [
        "tf32=true",
        "autocast=bfloat16",
        "deterministic=false",
        "model=vgg16",
        "optimizer=adamw clip=0.5",
        "paced=true",
    ],
)
def test_no_setting_raises_a_false_alarm(train, line):
    assert train(f"{SHARED} model=resnet18 {line}").record.agrees


@needs(1)
@pytest.mark.parametrize("backend", ["bucketed", "byteps"])
@pytest.mark.parametrize("where", [SHARED, "gpus=1"])
def test_crossing_the_barrier_changes_no_bit(train, backend, where):
    line = f"{where} steps=8 model=resnet18 optimizer=adamw backend={backend}"
    kept, crossed = (train(f"{line} backend.cross_barrier={on}").record for on in ("false", "true"))
    assert (crossed.verdict, crossed.cross_barrier.steps) == ("identical", 5)
    assert crossed.weights_sha256 == kept.weights_sha256


@chosen
@needs(2)
@pytest.mark.parametrize("method", ["topk", "local_sgd backend.period=3 backend.outer_momentum=0.9"])
def test_the_methods_do_over_nccl_what_they_define(train, method):
    record = train(f"gpus=2 steps=8 model=branchnet backend={method}").record
    assert (record.verdict, record.environment["transport"]) == ("approximate", "nccl")


@needs(1)
@pytest.mark.parametrize("backend", ["bucketed", "byteps"])
def test_three_ranks_that_cross_the_barrier_have_the_serial_bits(train, backend):
    assert_crossing_is_serial(train, f"{SHARED} nodes=3", backend)


@chosen
@needs(3)
@pytest.mark.parametrize("backend", ["bucketed", "byteps"])
def test_so_they_have_over_nccl_in_rank_order(train, backend):
    assert_crossing_is_serial(train, "gpus=3 steps=8 reduction=ordered", backend)


@needs(1)
@pytest.mark.parametrize("where", [f"{SHARED} nodes=3", "gpus=1 steps=8 reduction=ordered"])
def test_a_step_that_clips_crosses_the_barrier(train, where):
    record = train(f"{where} clip=0.1 backend=bucketed backend.cross_barrier=true").record
    assert (record.agrees, record.cross_barrier.steps) == (True, 5)


@chosen
@needs(1)
def test_exact_gives_one_model_on_uneven_nodes(train):
    line = f"{SHARED} reduction=exact global_batch=96"
    runs = [train(f"{line} {layout}").record for layout in ("nodes=1", "backend=byteps nproc_per_node=[2,1]")]
    assert [run.verdict for run in runs] == ["identical"] * 2
    assert runs[0].weights_sha256 == runs[1].weights_sha256


@chosen
@needs(1)
@pytest.mark.parametrize(
    ("fault", "cause"), [("sum_not_mean", "gradient_scale"), ("same_dropout", "shared_randomness")]
)
def test_a_fault_is_named(train, fault, cause):
    assert train(f"{SHARED} fault={fault}").record.finding.cause == cause


@needs(1)
def test_tf32_hides_no_wrong_weighting(train):
    """The last micro-batch lacks one sample in 2,000, which changes the gradient by less than TF32 does."""
    line = "tf32=true fault=mean_of_means batch_size=2000 dataset.samples=3999 steps=1"
    assert train(f"{SHARED} {line}").record.finding.cause == "unequal_weighting"


@chosen
@needs(1)
def test_a_resumed_run_has_the_same_weights(train):
    line = f"{SHARED} optimizer=adamw checkpoint_every=4 dataset.test_samples=0"
    cut = train(line, inject=when_rank_reaches(0, 6, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    record = execute(prepare(compose(line.split())), cut.folder, resume=True)
    assert record.weights_sha256 == train(line).record.weights_sha256


@needs(1)
@pytest.mark.parametrize("backend", WRAPPERS)
def test_bytepss_wrappers_give_the_serial_runs_bits(train, backend):
    wrappers_build()
    runs = [train(f"{SHARED} model=branchnet backend={name}").record for name in ("serial", backend)]
    assert [(run.verdict, run.weights_sha256) for run in runs] == [("identical", runs[0].weights_sha256)] * 2


@chosen
@needs(2)
@pytest.mark.parametrize("backend", LOSSLESS)
def test_two_gpus_over_nccl_give_the_serial_runs_bits(train, backend):
    if backend in WRAPPERS:
        wrappers_build()
    record = train(f"gpus=2 steps=8 backend={backend}").record
    assert (record.verdict, record.environment["shared_gpus"]) == ("identical", False)
    assert (
        record.weights_sha256 == train("gpus=2 steps=8 backend=serial transport=gloo").record.weights_sha256
    )
