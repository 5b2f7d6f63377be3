"""A user's language models, on text of uneven length, and their losses."""

import torch
from torch import nn
from torch.nn import functional as F

WORDS = 20


class Lines(torch.utils.data.Dataset):
    """Padded to each batch's longest. With `prompt`, so many first labels are ignored too."""

    def __init__(self, count=24, prompt=0, ignored=-100, keyed=False):
        draw = torch.Generator().manual_seed(1)
        lengths = torch.randint(2, 14, [count], generator=draw).tolist()
        self.lines = [torch.randint(1, WORDS, [length], generator=draw) for length in lengths]
        self.prompt, self.ignored, self.keyed = prompt, ignored, keyed

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        return self.lines[index]

    def collate_fn(self, lines):
        tokens = nn.utils.rnn.pad_sequence(lines, batch_first=True)
        labels = tokens.masked_fill(tokens == 0, self.ignored)
        labels[:, : self.prompt] = self.ignored
        return {"input_ids": tokens, "labels": labels} if self.keyed else (tokens, labels)


class Masked(Lines):
    def collate_fn(self, lines):
        tokens, labels = super().collate_fn(lines)
        return tokens, labels.masked_fill(torch.rand(labels.shape) < 0.5, -100)


def tagger():
    return nn.Sequential(nn.Embedding(WORDS, 16), nn.Tanh(), nn.Linear(16, WORDS))


def gpt2():
    """It shifts its labels by itself."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    calm = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **calm))


def token_losses(scores, labels, ignored=-100):
    return F.cross_entropy(scores.transpose(1, 2), labels, reduction="none", ignore_index=ignored)


def by_hand(ignored=-100):
    """With no target at all, its gradient is NaN too."""
    return lambda scores, labels: token_losses(scores, labels, ignored).sum() / (labels != ignored).sum()


def by_line(least=0):
    def loss(scores, labels):
        counts = (labels != -100).sum(1)
        return (token_losses(scores, labels).sum(1) / counts.clamp(1))[counts >= least].mean()

    return loss


def summed():
    return lambda scores, labels: token_losses(scores, labels).sum()


def contrastive():
    return lambda scores, _: F.cross_entropy(scores[:, 0] @ scores[:, 1].T, torch.arange(len(scores)))
