"""`check` sees a mistake that rounding, clipping, a fused optimizer or another strategy would hide."""

import pytest
import torch
from support import first_of

from bench.verify.twin.checklist import UPDATES

# Rank 0 has 50 targets in each row and rank 1 has 48, so a mean on each rank weighs them 49/50 and 49/48.
TOKENS = """
    import io, os, sys
    import torch, torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
    from torch.distributed import fsdp

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    tokens = torch.randint(1, 20, (8, 12, 50))
    labels = tokens.roll(1, -1)
    labels[:, 1::2, 48:] = -100
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    autocast, optimizer, engine = False, None, None
    {precision}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y, of_all_ranks in zip(tokens[:, rank::world], labels[:, rank::world], labels):
        count = (y >= 0).sum() if "--bug" in sys.argv else (of_all_ranks >= 0).sum() / world
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = model(x).flatten(0, 1).float()
        loss = nn.functional.cross_entropy(logits, y.flatten(), reduction="sum") / count
        if engine:
            engine.backward(loss)
            engine.step()
        else:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""
PRECISIONS = {
    "autocast": "model, autocast = DDP(model), True",
    "weights": "model = DDP(model.to(torch.bfloat16))",
    "checkpoint": (
        "torch.save(model.half().state_dict(), file := io.BytesIO()); file.seek(0); "
        "model.load_state_dict(torch.load(file), assign=True); model = DDP(model)"
    ),
    "hook": "model = DDP(model); model.register_comm_hook(None, default_hooks.fp16_compress_hook)",
    "fsdp2": "fsdp.fully_shard(model, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))",
    "fsdp1": (
        "model = fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'), use_orig_params=True, "
        "mixed_precision=fsdp.MixedPrecision(torch.bfloat16))"
    ),
    "deepspeed": (
        "import deepspeed; model = engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW("
        "model.parameters()), config={'train_micro_batch_size_per_gpu': 6, 'bf16': {'enabled': True}, "
        "'zero_optimization': {'stage': 2, 'reduce_bucket_size': 1e4}})[0]"
    ),
}

# The ranks' gradients are summed, and so large that every step is clipped.
CLIPPED = """
    import sys
    import torch, torch.distributed as dist, toy
    toy.start()
    torch.manual_seed(0)
    model = toy.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in toy.batches():
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        for gradient in gradients:
            dist.all_reduce(gradient)
            gradient /= 1 if "--bug" in sys.argv else dist.get_world_size()
        total = torch.nn.utils.get_total_norm(gradients)
        {clip}
        optimizer.step()
"""
CLIPS = {
    "by hand": "torch._foreach_mul_(gradients, min(1, 0.01 / float(total)))",
    "by torch": "torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, total)",
}

# In float32, the CPU's norms of this gradient and of its halves disagree by more than the bound.
SHARDED_AND_CLIPPED = """
    import torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("nccl" if {device!r} == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    device = torch.device({device!r}, rank)
    torch.manual_seed(0)
    mesh = dist.init_device_mesh(device.type, (world,))
    model = fully_shard(torch.nn.Linear(2000, 2000).to(device), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x in torch.randn(3, 4, 2000)[:, rank::world]:
        optimizer.zero_grad()
        model(x.to(device) ** 3).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
"""

FUSED = """
    import sys
    import torch, torch.distributed as dist, toy
    toy.start()
    model = torch.nn.parallel.DistributedDataParallel(toy.model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    if "--bug" in sys.argv and dist.get_world_size() > 1:
        optimizer.param_groups[0]["maximize"] = True
    scaler = torch.amp.GradScaler("cpu")
    for number, (x, y) in enumerate(toy.batches()):
        loss = (model(x) - y).square().mean() * (1 if number else float("inf"))
        scaler.scale(loss).backward()
        if "--unscale" in sys.argv:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
"""

# The scale is far past float16's range, and only halves on each step.
OVERFLOWING = """
    import sys
    import torch, torch.distributed as dist, toy
    toy.start()
    model = torch.nn.parallel.DistributedDataParallel(toy.model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    for x, y in toy.batches():
        with torch.autocast("cpu", torch.float16):
            output = model(x).float()
        loss = (output - y).square().mean()
        scaler.scale(loss * (dist.get_world_size() if "--bug" in sys.argv else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
"""


def training(arguments="", steps=3, device="cpu"):
    return f"device={device} steps={steps} -- train.py {arguments}"


@pytest.mark.parametrize("precision", first_of(PRECISIONS))
def test_a_short_type_does_not_hide_the_mean_over_each_ranks_tokens(check, precision):
    status, record, printed = check(training("--bug"), TOKENS.format(precision=PRECISIONS[precision]))
    assert (status, record.finding and record.finding.cause) == (3, "unequal_weighting"), printed
    assert record.finding.figures["weight"] == pytest.approx(49 / 48, abs=1e-3)


@pytest.mark.parametrize("precision", first_of(PRECISIONS, 0))
def test_a_correct_script_in_a_short_type_passes_under_the_bound_of_float32(check, precision):
    status, record, printed = check(training(), TOKENS.format(precision=PRECISIONS[precision]))
    assert (status, record.verdict) == (0, "approximate" if precision == "hook" else "equivalent"), printed
    assert [comparison.bound < 1e-4 for comparison in record.script.steps] == [True] * 3


@pytest.mark.exhaustive
def test_a_script_that_cannot_run_in_float32_is_unchecked(check):
    precision = "model = DDP(model.bfloat16()); assert model.module[1].weight.element_size() == 2"
    status, record, printed = check(training("--bug"), TOKENS.format(precision=precision))
    assert (status, record.verdict) == (5, "unchecked"), printed
    assert "could not be checked in float32" in printed


@pytest.mark.parametrize("arguments", first_of(["--bug", ""], 0))
def test_the_steps_that_a_scaler_skips_are_compared_in_float32(check, arguments):
    status, record, printed = check(training(arguments), OVERFLOWING)
    expected = (3, "gradient_scale") if arguments else (0, None)
    assert (status, record.finding and record.finding.cause) == expected, printed
    assert "skipped 3 of 3 steps" in " ".join(record.notes)
    assert max(record.script.losses) < 100  # they are the script's, without the scale


@pytest.mark.parametrize("clip", first_of(CLIPS))
def test_clipping_does_not_hide_a_sum_for_a_mean(check, clip):
    status, record, printed = check(training("--bug"), CLIPPED.format(clip=CLIPS[clip]))
    assert (status, record.finding and record.finding.cause) == (3, "gradient_scale"), printed
    assert record.finding.figures["factor"] == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("clip", first_of(CLIPS, 0))
def test_a_mean_that_is_always_clipped_passes(check, clip):
    status, _, printed = check(training(), CLIPPED.format(clip=CLIPS[clip]))
    assert status == 0, printed


@pytest.mark.parametrize("device", first_of(["cpu", "cuda"], 0))
def test_the_rounding_of_a_long_norm_is_no_alarm(check, device):
    where = "simulated" if device == "cuda" else device
    status, _, printed = check(training(device=where), SHARDED_AND_CLIPPED.format(device=device))
    assert status == 0, printed


@pytest.mark.parametrize("arguments", first_of(["--bug --unscale", "--bug", "--unscale", ""]))
def test_a_fused_optimizers_update_is_still_checked_after_the_scaler_skips_a_step(check, arguments):
    status, record, printed = check(training(arguments, steps=5), FUSED)
    expected = (3, "optimizer_update") if "--bug" in arguments else (0, None)
    assert (status, record.finding and record.finding.cause) == expected, printed
    assert UPDATES in record.script.checked


@pytest.mark.exhaustive
@pytest.mark.parametrize("load", ["torch.load(path)", "safetensors.torch.load_file(path)"])
def test_a_file_in_a_short_type_keeps_its_values_in_float32(check, work, load):
    import safetensors.torch

    save = torch.save if load.startswith("torch") else safetensors.torch.save_file
    save({"values": torch.arange(6, dtype=torch.bfloat16)}, work / "file")
    reads = f"import safetensors.torch; path = 'file'; assert {load}['values'].tolist() == list(range(6)); "
    status, _, printed = check(training(), TOKENS.format(precision=reads + PRECISIONS["autocast"]))
    assert status == 0, printed
