"""A small language model and padded text of uneven length, for the cases beside this file."""

import torch


def model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(
        GPT2Config(
            vocab_size=65, n_positions=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=64, eos_token_id=64
        )
    )


def rows(count=192):
    draw = torch.Generator().manual_seed(1)
    lengths = torch.randint(3, 32, (count,), generator=draw).tolist()
    return [{"input_ids": torch.randint(64, (length,), generator=draw)} for length in lengths]


def collate(samples):
    ids = torch.nn.utils.rnn.pad_sequence(
        [sample["input_ids"] for sample in samples], batch_first=True, padding_value=64
    )
    return {
        "input_ids": ids,
        "attention_mask": (ids != 64).long(),
        "labels": ids.masked_fill(ids == 64, -100),
    }
