"""A small transformer that predicts a text's next byte, with all that makes a model awkward to replicate.

Its positions are frozen, its output layer is tied to its embedding, each micro-batch skips layers at random,
and its batches are dicts. From the project's root:

    python -m bench --config-dir examples experiment=language_model
"""

from pathlib import Path

import torch
from torch import nn


class Transformer(nn.Module):
    def __init__(self, width=32, layers=3, context=32, skip=0.5):
        super().__init__()
        self.skip = skip
        self.embedding = nn.Embedding(256, width)
        nn.init.normal_(self.embedding.weight, std=0.05)
        angles = torch.arange(context)[:, None] / 100 ** (torch.arange(width // 2) / (width // 2))
        self.positions = nn.Parameter(0.05 * torch.cat([angles.sin(), angles.cos()], 1), requires_grad=False)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.embedding(tokens) + self.positions[:length]
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        for number, layer in enumerate(self.layers):
            if not (self.training and number and torch.rand(()) < self.skip):
                x = layer(x, future)
        return self.head(self.norm(x))


def passages(path=Path(__file__).parent.parent / "LICENSE", context=32):
    """The training set, and the text's last tenth as the test set."""
    text = torch.tensor(list(Path(path).read_bytes()))
    samples = [
        {"tokens": window[:-1], "labels": window[1:]} for window in text.unfold(0, context + 1, context)
    ]
    return samples[: -len(samples) // 10], samples[-len(samples) // 10 :]


def smoothed_loss(smoothing=0.0):
    def loss(scores, batch):
        return nn.functional.cross_entropy(
            scores.flatten(0, 1), batch["labels"].flatten(), label_smoothing=smoothing
        )

    return loss
