"""A framework trains under the strategy that the script asks for, or else the script is not judged."""

import pytest
from support import first_of

# torch's clipping is right under DDP. Under FSDP it sees only the norm of a rank's shard.
CLIPS_A_SHARD = """
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    import torch, toy

    plugin = FullyShardedDataParallelPlugin(fsdp_version=1, use_orig_params=True)
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(0)
    model = toy.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = torch.utils.data.DataLoader(toy.dataset(), 4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x, y in loader:
        accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
"""

TRAINER = """
    from transformers import Trainer, TrainingArguments
    import tiny_lm

    zero = {{"zero_optimization": {{"stage": 3}}, "train_micro_batch_size_per_gpu": "auto"}}
    zero["optimizer"] = {{"type": "AdamW", "params": {{"lr": "auto"}}}}  # DeepSpeed's own, with a CUDA kernel
    arguments = TrainingArguments("out", per_device_train_batch_size=2, {})
    Trainer(tiny_lm.model(), arguments, tiny_lm.collate, tiny_lm.rows()).train()
"""

LIGHTNING = """
    import lightning, torch, toy

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = toy.model()

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    trainer = lightning.Trainer(accelerator="gpu", devices=8, strategy="{}", max_epochs=2)
    trainer.fit(Regression(), torch.utils.data.DataLoader(toy.dataset(), 4, shuffle=True))
"""

# Each has the strategy that it asks for, and the cause of its difference if it has one.
SCRIPTS = {
    "accelerate": (CLIPS_A_SHARD, "FSDP", "local_gradient"),
    "trainer with FSDP": (TRAINER.format("fsdp='full_shard'"), "FSDP", None),
    "trainer with ZeRO": (TRAINER.format("deepspeed=zero"), "DeepSpeed", None),
    "lightning with FSDP": (LIGHTNING.format("fsdp"), "FSDP", None),
    "lightning with ZeRO": (LIGHTNING.format("deepspeed_stage_2"), "DeepSpeed", None),
}


@pytest.mark.parametrize("name", first_of(SCRIPTS))
def test_on_simulated_gpus_a_script_is_judged_under_its_own_strategy(check, name):
    script, strategy, cause = SCRIPTS[name]
    status, record, printed = check("device=simulated steps=3 -- train.py", script)
    assert (status, [finding.cause for finding in record.findings]) == ((3, [cause]) if cause else (0, [])), (
        printed
    )
    assert (record.script.device, record.script.transport) == ("simulated", "nccl")
    assert strategy in record.script.strategy
    if cause:
        assert "accelerator.clip_grad_norm_" in record.finding.message


@pytest.mark.parametrize("name", first_of(SCRIPTS))
def test_on_the_cpu_a_script_that_would_not_get_its_strategy_is_unchecked(check, name):
    script, strategy, _ = SCRIPTS[name]
    status, record, printed = check("device=cpu steps=3 -- train.py", script)
    assert (status, record.verdict) == (5, "unchecked"), printed
    assert any(f"it asks for {strategy}" in note and "device=simulated" in note for note in record.notes)
