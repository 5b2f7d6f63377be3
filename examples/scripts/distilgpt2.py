"""Fine-tunes the pretrained distilgpt2, which it downloads, on padded lines of Python's own help texts."""

from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import toy
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

device = toy.start_on_gpus()
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
lines = sorted(
    {line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 5}
)
rows = [tokenizer(line, truncation=True, max_length=24) for line in lines[:2400]]
model = torch.nn.parallel.DistributedDataParallel(
    AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
for batch in toy.batches(rows, 2, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False)):
    batch = batch.to(device)
    targets = (batch["labels"][:, 1:] != -100).sum()
    dist.all_reduce(targets)
    (model(**batch, num_items_in_batch=targets).loss * dist.get_world_size()).backward()
    optimizer.step()
    optimizer.zero_grad()
