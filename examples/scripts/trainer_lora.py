"""LoRA under the Trainer, with gradient checkpoints, an evaluation and saved checkpoints."""

import peft
import tiny_lm
from transformers import Trainer, TrainingArguments

model = peft.get_peft_model(
    tiny_lm.model(), peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
)
arguments = TrainingArguments(
    "lora",
    per_device_train_batch_size=4,
    num_train_epochs=2,
    learning_rate=1e-2,
    gradient_checkpointing=True,
    eval_strategy="steps",
    eval_steps=5,
    save_steps=5,
    ddp_find_unused_parameters=False,
    remove_unused_columns=False,
)
Trainer(model, arguments, tiny_lm.collate, tiny_lm.rows(96), tiny_lm.rows(20)).train()
