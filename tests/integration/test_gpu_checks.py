"""`check` on scripts that use the GPU. With one GPU the ranks share it, and with two they run over NCCL."""

import importlib.util
import textwrap

import pytest
from gpu_marks import DEVICE, choose, chosen, enough_gpus, needs  # noqa: F401 (a fixture)

from bench.launch.placement import this_machine
from bench.verify.twin.checklist import UPDATES

START = """
import os, sys
import torch, torch.distributed as dist, toy
from torch import nn

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
torch.manual_seed(0)
world = dist.get_world_size()
"""

# The ranks' counts of targets differ by 0.4%, which TF32's rounding or bfloat16's would hide.
TOKEN_MEAN = """
    tokens = torch.randint(1, 20, (8, 8, 256), generator=torch.Generator().manual_seed(0))
    labels = tokens.roll(1, -1)
    labels[:, 1::2, 255:] = -100
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)).cuda()
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in zip(tokens[:, rank::world], labels[:, rank::world]):
        with torch.autocast("cuda", torch.bfloat16, enabled="--bf16" in sys.argv):
            loss = nn.functional.cross_entropy(model(x.cuda()).flatten(0, 1), y.cuda().flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""

HABITS = """
    habit = sys.argv[1]
    if habit == "asks_for_the_name":
        print(torch.cuda.get_device_name(rank))
    model = nn.parallel.DistributedDataParallel(toy.model().to(rank), device_ids=[rank])
    optimizer = torch.optim.AdamW(model.parameters(), fused=habit == "scales_a_fused_step")
    scaler = torch.amp.GradScaler(init_scale=2.0**10, enabled=habit == "scales_a_fused_step")
    data = toy.dataset()
    if habit == "keeps_data_on_the_gpu":
        data = torch.utils.data.TensorDataset(*(tensor.to(rank) for tensor in data.tensors))
    for step, (x, y) in enumerate(toy.batches(data)):
        if habit not in ("keeps_data_on_the_gpu", "lets_ddp_move_inputs"):
            x = x.to(rank)
        loss = nn.functional.mse_loss(model(x), y if habit == "keeps_data_on_the_gpu" else y.to(rank))
        if habit == "scales_a_fused_step" and step == 0:
            loss = loss * float("inf")
        if habit == "waits_alone" and step == 2 and rank == 1:
            dist.barrier()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""

FULL_TENSOR = """
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(toy.model().cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in toy.batches():
        nn.functional.mse_loss(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
        whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
"""

PARALLELIZED = """
    import os, sys
    import torch, toy
    import bench

    gpu = int(os.environ["LOCAL_RANK"])
    model = toy.model().to(gpu)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = bench.parallelize(model, optimizer, sys.argv[1])
    for x, y in toy.batches():
        torch.nn.functional.mse_loss(model(x.to(gpu)), y.to(gpu)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
"""

ACCELERATE = """
    import sys
    import torch, toy
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    is_sharded = "--fsdp" in sys.argv
    plugin = FullyShardedDataParallelPlugin(fsdp_version=1, use_orig_params=True) if is_sharded else None
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(0)
    model = toy.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = torch.utils.data.DataLoader(toy.dataset(), 4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x, y in loader:
        prediction = model(x)
        accelerator.backward(torch.nn.functional.mse_loss(prediction, y))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # under FSDP it sees only a shard
        optimizer.step()
        optimizer.zero_grad()
        accelerator.gather(prediction.detach())
"""


@pytest.fixture
def on_gpu(check):
    """Checks an example, or a script of the test's own. The folder is a copy, so it needs no sandbox."""

    def on_gpu(line, script="", start=START, device="cuda", library="torch"):
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
        settings = f"device={device} steps=5 in_place=true"
        status, record, printed = check(f"{settings} -- {line}", start + textwrap.dedent(script))
        return (status, record.finding.cause if record.finding else record.verdict), record, printed

    return on_gpu


@needs(1)
@pytest.mark.parametrize("arguments", ["", "--bf16"])
def test_a_gpu_hides_no_small_mistake(on_gpu, arguments):
    answer, record, printed = on_gpu(f"train.py {arguments}", TOKEN_MEAN)
    assert (answer, record.environment["device"]) == ((3, "unequal_weighting"), DEVICE), printed


@needs(1)
@pytest.mark.parametrize(
    "habit",
    ["asks_for_the_name", "keeps_data_on_the_gpu", "lets_ddp_move_inputs", choose("scales_a_fused_step")],
)
def test_a_habit_of_gpu_scripts_passes(on_gpu, habit):
    answer, record, printed = on_gpu(f"train.py {habit}", HABITS)
    assert (answer, UPDATES in record.script.checked) == ((0, "equivalent"), True), printed


@needs(1)
@pytest.mark.parametrize(
    ("line", "library"),
    [
        ("resnet18.py", "torchvision"),
        ("fsdp_wrapped.py", "torch"),
        ("spawned_on_cuda.py", "torch"),
        ("lightning_gpus.py", "lightning"),
        choose("deepspeed_zero.py 3", "deepspeed"),
    ],
)
def test_a_correct_example_passes(on_gpu, line, library):
    answer, _, printed = on_gpu(line, library=library)
    assert answer == (0, "equivalent"), printed


@needs(1)
@pytest.mark.parametrize("backend", ["bucketed", "byteps"])
def test_a_script_under_parallelize_passes(on_gpu, backend):
    answer, _, printed = on_gpu(f"train.py {backend}", PARALLELIZED, start="")
    assert (answer, f"bench.parallelize: {backend}" in printed) == ((0, "equivalent"), True), printed


@chosen
@needs(1)
def test_fsdps_whole_tensors_can_be_gathered(on_gpu):
    answer, _, printed = on_gpu("train.py", FULL_TENSOR)
    assert answer == (0, "equivalent"), printed


@needs(1)
@pytest.mark.parametrize(
    ("arguments", "expected"), [("", (0, "equivalent")), ("--fsdp", (3, "local_gradient"))]
)
def test_accelerate_is_judged_under_the_strategy_that_it_asks_for(on_gpu, arguments, expected):
    answer, _, printed = on_gpu(f"train.py {arguments}", ACCELERATE, start="", library="accelerate")
    assert answer == expected, printed


@needs(1)
def test_by_default_no_gpu_is_shared(on_gpu):
    answer, record, printed = on_gpu("train.py asks_for_the_name", HABITS, device="auto")
    device = DEVICE if len(this_machine().gpus) >= 2 else "simulated"
    assert (answer, record.environment["device"]) == ((0, "equivalent"), device), printed


@chosen
@needs(2)
def test_ranks_that_are_out_of_step_over_nccl_are_named(on_gpu):
    answer, record, printed = on_gpu("train.py waits_alone", HABITS)
    assert answer == (3, "out_of_step"), printed
    assert "rank 1 is in barrier" in record.finding.message
