"""`check` sees a mistake that rounding, clipping, a fused optimizer or another strategy would hide."""

import shlex
import textwrap

import numpy as np
import pytest
import torch
from support import ROOT, first_of, run_command

from bench.records import read_record
from bench.verify.twin.verifier import UPDATES
from tests.integration.verify.test_twin_rules import judged, mix, step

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

ASKS_FOR = {
    "accelerate": """
        import torch
        from accelerate import Accelerator, FullyShardedDataParallelPlugin
        Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1))
    """,
    "trainer": """
        import torch, tiny_lm, transformers
        arguments = transformers.TrainingArguments("out", fsdp="full_shard")
        transformers.Trainer(tiny_lm.model(), arguments, train_dataset=tiny_lm.rows()).train()
    """,
    "trainer with ZeRO": """
        import torch, tiny_lm, transformers
        zero = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto"}
        arguments = transformers.TrainingArguments("out", deepspeed=zero)
        transformers.Trainer(tiny_lm.model(), arguments, train_dataset=tiny_lm.rows()).train()
    """,
    "lightning": """
        import torch, lightning
        lightning.Trainer(accelerator="gpu", strategy="fsdp")
    """,
}


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples/scripts"), prepend=":")

    def check(script, arguments="", steps=3):
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        line = f"check out=out steps={steps} -- train.py {arguments}"
        status, printed = run_command(*shlex.split(line), cwd=tmp_path)
        return status, read_record(tmp_path / "out"), printed

    return check


@pytest.mark.parametrize("precision", first_of(PRECISIONS))
def test_a_short_type_does_not_hide_the_mean_over_each_ranks_tokens(check, precision):
    status, record, printed = check(TOKENS.format(precision=PRECISIONS[precision]), "--bug")
    assert (status, record.finding and record.finding.cause) == (3, "unequal_weighting"), printed
    assert record.finding.figures["weight"] == pytest.approx(49 / 48, abs=1e-3)


@pytest.mark.parametrize("precision", first_of(PRECISIONS, 0))
def test_a_correct_script_in_a_short_type_passes_under_the_bound_of_float32(check, precision):
    status, record, printed = check(TOKENS.format(precision=PRECISIONS[precision]))
    assert (status, record.verdict) == (0, "approximate" if precision == "hook" else "equivalent"), printed
    assert [comparison.bound < 1e-4 for comparison in record.script.steps] == [True] * 3


@pytest.mark.exhaustive
def test_a_script_that_cannot_run_in_float32_is_unchecked(check):
    precision = "model = DDP(model.bfloat16()); assert model.module[1].weight.element_size() == 2"
    status, record, printed = check(TOKENS.format(precision=precision), "--bug")
    assert (status, record.verdict) == (5, "unchecked"), printed
    assert "could not be checked in float32" in printed


@pytest.mark.parametrize("clip", first_of(CLIPS, 2))
def test_clipping_does_not_hide_a_sum_for_a_mean(check, clip):
    status, record, printed = check(CLIPPED.format(clip=CLIPS[clip]), "--bug")
    assert (status, record.finding and record.finding.cause) == (3, "gradient_scale"), printed
    assert record.finding.figures["factor"] == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("clip", first_of(CLIPS, 0))
def test_a_mean_that_is_always_clipped_passes(check, clip):
    status, _, printed = check(CLIPPED.format(clip=CLIPS[clip]))
    assert status == 0, printed


@pytest.mark.parametrize("arguments", first_of(["--bug --unscale", "--bug", "--unscale", ""]))
def test_a_fused_optimizers_update_is_still_checked_after_the_scaler_skips_a_step(check, arguments):
    status, record, printed = check(FUSED, arguments, steps=5)
    expected = (3, "optimizer_update") if "--bug" in arguments else (0, None)
    assert (status, record.finding and record.finding.cause) == expected, printed
    assert UPDATES in record.script.checked


@pytest.mark.parametrize("framework", first_of(ASKS_FOR))
def test_a_script_that_would_not_get_its_strategy_is_unchecked(check, framework):
    status, record, printed = check(ASKS_FOR[framework])
    assert (status, record.verdict) == (5, "unchecked"), printed
    assert f"it asks for {'DeepSpeed' if 'ZeRO' in framework else 'FSDP'}" in printed


def rescaled(factors):
    """Both sides multiply their gradient by a factor, after the backward pass."""
    for number, factor in enumerate(factors):
        ranks, twin = step(number, given=(factor / 2,) * 2, due=(factor / 2,) * 2)
        twin.gradients.local = [mix([1 / factor], [twin.gradients.delivered])]
        yield ranks, twin


@pytest.mark.parametrize(
    ("factors", "is_hidden"),
    [([1, 1], False), ([1 / 3, 1 / 3], False), ([0.2, 1, 0.3], False), ([0.2, 0.3], True), ([0.2], True)],
)
def test_only_a_factor_that_varies_and_is_never_one_calls_for_an_unclipped_launch(factors, is_hidden):
    spot = judged(rescaled(factors)).blind_spot()
    assert (spot is not None and spot.unclipped) == is_hidden


def test_clipping_that_a_short_type_blurs_is_found_in_float32():
    first = judged([step(0, roundoff=2.0**-8)])
    first.look_behind(first.blind_spot(), judged(rescaled([0.200, 0.201])))
    assert first.blind_spot().unclipped
    first.look_behind(first.blind_spot(), judged(rescaled([0.200, 0.201])))
    assert (first.blind_spot(), first.verdict()) == (None, "equivalent")


def test_a_launch_that_kept_a_short_type_does_not_earn_a_pass():
    first, further = (judged([step(0, roundoff=2.0**-8)]) for _ in range(2))
    first.look_behind(first.blind_spot(), further)
    assert first.verdict() == "unchecked"


@pytest.mark.parametrize("broken", ["twin", "ranks"])
def test_weights_that_are_not_finite_never_pass_for_a_checked_update(broken):
    steps = [step(number) for number in range(3)]
    for ranks, twin in steps:
        for update in (*ranks, twin):
            is_broken = (update is twin) == (broken == "twin")
            update.weights_before = {"net:first": np.zeros(4)}
            update.weights_after = {"net:first": np.full(4, np.nan if is_broken else 1.0)}
    verifier = judged(steps)
    assert (UPDATES in verifier.summary([]).checked, verifier.verdict() == "different") == (
        (broken == "ranks",) * 2
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("load", ["torch.load(path)", "safetensors.torch.load_file(path)"])
def test_a_file_in_a_short_type_keeps_its_values_in_float32(check, tmp_path, load):
    import safetensors.torch

    save = torch.save if load.startswith("torch") else safetensors.torch.save_file
    save({"values": torch.arange(6, dtype=torch.bfloat16)}, tmp_path / "file")
    reads = f"import safetensors.torch; path = 'file'; assert {load}['values'].tolist() == list(range(6)); "
    status, _, printed = check(TOKENS.format(precision=reads + PRECISIONS["autocast"]))
    assert status == 0, printed
