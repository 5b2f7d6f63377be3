"""transformers#34242: each rank averages over its own tokens."""

import sys
import tempfile

import tiny_lm
from transformers import Trainer, TrainingArguments

BUG = "--bug" in sys.argv
arguments = TrainingArguments(
    tempfile.mkdtemp(),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    max_steps=8,
    learning_rate=1e-3,
    warmup_steps=2,
    weight_decay=0.1,
    use_cpu=True,
    report_to=[],
    save_strategy="no",
    remove_unused_columns=False,
    average_tokens_across_devices=not BUG,
)
Trainer(
    model=tiny_lm.model(), args=arguments, train_dataset=tiny_lm.rows(), data_collator=tiny_lm.collate
).train()
