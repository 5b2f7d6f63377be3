"""A small GPT. On images it reads patches in place of tokens, and gives one class for the whole."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_WIDTH, _HEADS, _DEPTH = 128, 4, 4
_PATCHES_A_SIDE = 4


class _Block(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self._is_causal = is_causal
        self.norm1, self.norm2 = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.mix = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self._is_causal)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))  # type: ignore[no-any-return]


class Transformer(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self._reads_text = len(shape) == 1
        self.embedding: nn.Embedding | nn.Conv2d
        if self._reads_text:
            self.embedding, length = nn.Embedding(classes, _WIDTH), shape[0]
        else:
            patch = (shape[1] // _PATCHES_A_SIDE, shape[2] // _PATCHES_A_SIDE)
            self.embedding = nn.Conv2d(shape[0], _WIDTH, patch, stride=patch)
            length = (shape[1] // patch[0]) * (shape[2] // patch[1])
        self.positions = nn.Parameter(0.02 * torch.randn(length, _WIDTH))
        self.blocks = nn.Sequential(*(_Block(is_causal=self._reads_text) for _ in range(_DEPTH)))
        self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, classes)
        if self._reads_text:
            nn.init.normal_(self.embedding.weight, std=0.02)
            self.head.weight = self.embedding.weight

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x) if self._reads_text else self.embedding(x).flatten(2).transpose(1, 2)
        x = self.norm(self.blocks(x + self.positions[: x.shape[1]]))
        return self.head(x if self._reads_text else x.mean(1))  # type: ignore[no-any-return]
