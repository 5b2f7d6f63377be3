"""Fine-tune distilgpt2 with LoRA, on the lines of a text.

It needs transformers and peft, and downloads the model. From the project's root:

python -m bench --config-dir examples experiment=lora
"""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"


def model(rank=8):
    adapters = LoraConfig(r=rank, target_modules=["c_attn"], lora_dropout=0.05, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(NAME, use_cache=False), adapters)


def optimizer(model, lr, faster=4):
    """The second matrix of each adapter starts at zero, and gets a higher rate."""
    first, second = (
        [p for name, p in model.named_parameters() if part in name] for part in ("lora_A", "lora_B")
    )
    return torch.optim.AdamW(
        [{"params": first}, {"params": second, "lr": faster * lr}], lr, betas=(0.9, 0.95)
    )


class Lines(list):
    def collate_fn(self, lines):
        """The padding is no target, so micro-batches have unequal numbers of those."""
        labels = pad_sequence(lines, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def lines(path=Path(__file__).parent.parent / "LICENSE"):
    """The training set, and every tenth line as the test set."""
    texts = [line.strip() for line in Path(path).read_text("utf-8").splitlines() if len(line.split()) > 1]
    found = list(map(torch.tensor, AutoTokenizer.from_pretrained(NAME)(texts, truncation=True)["input_ids"]))
    return Lines(line for number, line in enumerate(found) if number % 10), Lines(found[::10])
