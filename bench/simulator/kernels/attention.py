"""The fused attention kernels: flash, memory-efficient and cuDNN's.

torch chooses among them as it would on a real GPU. All three compute the same function, and differ in how
they lay out their tensors and say what is masked. So each is translated into one `FusedAttention`.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.probe.private.dispatcher import operation
from bench.simulator import GAP
from bench.simulator.kernels.table import kernel, wide

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]

_ON_CPU = "_scaled_dot_product_flash_attention_for_cpu"
# The memory-efficient kernel's `custom_mask_type`.
_CAUSAL_FROM_START, _CAUSAL_FROM_END = 1, 2


@dataclass(frozen=True)
class FusedAttention:
    """Attention on tensors of the shape (batch, head, position, feature), computed in float32.

    The CPU's fused kernel does it if it can. That lacks dropout, values of another width than the keys, and
    the gradient of the bias, for which the weights are written out.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool  # with the first query beside the first key
    scale: float | None
    dropout: float
    seed: Tensor  # of the dropout's mask, which the backward pass draws again

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the output, and for each query the logarithm of the softmax's denominator."""
        query, key, value = self._operands()
        if self._suits_cpu_kernel():
            fused = operation(_ON_CPU)(query, key, value, 0.0, self.is_causal, **self._options())
            return fused[0], fused[1].contiguous()
        scores = self._scores(query, key)
        # A query that may see no key has an output of zero.
        log_sum = scores.logsumexp(-1).nan_to_num(nan=math.nan, neginf=0.0)
        weights = scores.softmax(-1).masked_fill_(scores == -math.inf, 0)
        return (weights * self._kept(weights)) @ value, log_sum

    def backward(self, gradient: Tensor, output: Tensor, log_sum: Tensor, of_bias: bool = False) -> Gradients:
        """Return the gradients of the query, the key, the value and, if asked, the bias."""
        query, key, value = self._operands()
        gradient, output = wide(gradient), wide(output)
        for_bias = None
        if self._suits_cpu_kernel() and not of_bias:
            tensors = (gradient, query, key, value, output.contiguous(), log_sum)
            backward = operation(f"{_ON_CPU}_backward")
            for_query, for_key, for_value = backward(*tensors, 0.0, self.is_causal, **self._options())
        else:
            weights = (self._scores(query, key) - log_sum[..., None]).exp()
            kept = self._kept(weights)
            for_value = (weights * kept).mT @ gradient
            for_scores = weights * ((gradient @ value.mT) * kept - (gradient * output).sum(-1, keepdim=True))
            for_query = for_scores @ key * self._scale()
            for_key = for_scores.mT @ query * self._scale()
            if of_bias and self.bias is not None:
                for_bias = for_scores.sum_to_size(self.bias.shape).to(self.bias.dtype)
        for_key, for_value = _joined_heads(for_key, self.key), _joined_heads(for_value, self.value)
        return for_query.to(self.query.dtype), for_key, for_value, for_bias

    def _operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the three in float32, with a key and a value for each of the query's heads."""

        def for_each_head(tensor: Tensor) -> Tensor:
            repeats = self.query.size(1) // tensor.size(1)
            return wide(tensor).repeat_interleave(repeats, dim=1) if repeats > 1 else wide(tensor)

        return wide(self.query), for_each_head(self.key), for_each_head(self.value)

    def _suits_cpu_kernel(self) -> bool:
        is_empty = not (self.query.numel() and self.key.numel())
        has_gaps = any(tensor.stride(-1) != 1 for tensor in (self.query, self.key, self.value))
        return not (self.dropout or is_empty or has_gaps) and self.key.size(-1) == self.value.size(-1)

    def _options(self) -> dict[str, Any]:
        """Return the CPU kernel's keywords. It wants a mask of four dimensions, without gaps in the last."""
        mask = self.bias
        if mask is not None:
            mask = wide(mask if mask.stride(-1) == 1 else mask.contiguous())[(None,) * (4 - mask.dim())]
        return {"attn_mask": mask, "scale": self._scale()}

    def _scale(self) -> float:
        return 1 / math.sqrt(self.query.size(-1)) if self.scale is None else self.scale

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = query @ key.mT * self._scale()
        if self.bias is not None:
            scores += self.bias
        if self.is_causal:
            scores += scores.new_full(scores.shape[-2:], -math.inf).triu(1)
        return scores

    def _kept(self, weights: Tensor) -> Tensor | float:
        """Return the factor by which dropout multiplies each weight."""
        if self.dropout in (0, 1):
            return 1 - self.dropout
        generator = torch.Generator(weights.device).manual_seed(int(self.seed))
        mask = weights.new_empty(weights.shape).bernoulli_(1 - self.dropout, generator=generator)
        return mask / (1 - self.dropout)


def _joined_heads(gradient: Tensor, of: Tensor) -> Tensor:
    """Sum a gradient over the query's heads that share one of the tensor's."""
    if gradient.size(1) != of.size(1):
        gradient = gradient.unflatten(1, (of.size(1), -1)).sum(2)
    return gradient.to(of.dtype)


def _new_seed(query: Tensor, dropout: float) -> Tensor:
    if dropout:
        return torch.randint(2**62, (), device=query.device)
    return query.new_zeros((), dtype=torch.int64)


def _like_query(output: Tensor, query: Tensor) -> Tensor:
    """Give an output the query's type and order in memory, on which a script's `view` may rely."""
    *outer, features = range(query.dim())
    order = [*sorted(outer, key=query.stride, reverse=True), features]
    like = torch.empty_permuted(output.shape, order, dtype=query.dtype, device=query.device)
    return like.copy_(output)


def _window(
    query: Tensor, key: Tensor, starts: tuple[Any, Any], left: int | None, right: int | None
) -> Tensor | None:
    """Return the bias that keeps each query to the keys of its own sequence, and to a window of those.

    `starts` has the positions at which packed sequences start, among the queries and among the keys, or None
    twice. A window is counted with the last query beside the last key, and a negative side is open.
    """
    left = None if left is None or left < 0 else left
    right = None if right is None or right < 0 else right
    if starts[0] is None and left is None and right is None:
        return None

    def places(tensor: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each position's sequence, and how far it lies before that sequence's end."""
        positions = torch.arange(tensor.size(2), device=tensor.device)
        ends = positions.new_tensor([len(positions)]) if bounds is None else bounds[1:].long()
        sequence = torch.bucketize(positions, ends, right=True)
        return sequence, ends[sequence.clamp(max=len(ends) - 1)] - positions

    query_sequence, query_to_end = places(query, starts[0])
    key_sequence, key_to_end = places(key, starts[1])
    ahead = query_to_end[:, None] - key_to_end
    hidden = query_sequence[:, None] != key_sequence
    if left is not None:
        hidden |= ahead < -left
    if right is not None:
        hidden |= ahead > right
    return torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -math.inf)


def _refuse(name: str, **options: Any) -> None:
    for option, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{GAP} aten::{name} with `{option}`.")


# Flash attention. torch's own kernel for `scaled_dot_product_attention` only transposes, and so do these.


def _heads_first(tensor: Tensor) -> Tensor:
    """Turn (batch, position, head, feature), or packed sequences without the batch, into our order."""
    return (tensor if tensor.dim() == 4 else tensor[None]).transpose(1, 2)


def _as_given(tensor: Tensor, given: Tensor) -> Tensor:
    return tensor.transpose(1, 2) if given.dim() == 4 else tensor[0].transpose(0, 1)


def _flash(
    tensors: tuple[Tensor, ...], starts: tuple[Any, Any], is_causal: bool, options: dict[str, Any], *rest: Any
) -> FusedAttention:
    query, key, value = map(_heads_first, tensors)
    left, right = options.get("window_size_left"), options.get("window_size_right")
    is_square = starts[0] is None and query.size(2) == key.size(2)
    bias = _window(query, key, starts, left, 0 if is_causal and not is_square else right)
    return FusedAttention(query, key, value, bias, is_causal and is_square, options.get("scale"), *rest)


@kernel("_flash_attention_forward")
def _flash_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    query_starts, key_starts, _, _, dropout, is_causal, debug_mask = rest
    others = {name: options.get(name) for name in ("seqused_k", "alibi_slopes", "block_table")}
    _refuse("_flash_attention_forward", return_debug_mask=debug_mask, **others)
    seed = _new_seed(query, dropout)
    attention = _flash((query, key, value), (query_starts, key_starts), is_causal, options, dropout, seed)
    output, log_sum = attention.forward()
    log_sum = log_sum if query.dim() == 4 else log_sum[0]
    return _like_query(_as_given(output, query), query), log_sum, seed, seed.clone(), query.new_empty(0)


@kernel("_flash_attention_backward")
def _flash_backward(gradient: Tensor, *rest: Any, **options: Any) -> Any:
    query, key, value, output, log_sum, query_starts, key_starts, _, _, dropout, is_causal, seed, _ = rest
    attention = _flash((query, key, value), (query_starts, key_starts), is_causal, options, dropout, seed)
    log_sum = log_sum if query.dim() == 4 else log_sum[None]
    gradients = attention.backward(_heads_first(gradient), _heads_first(output), log_sum)
    return tuple(_as_given(tensor, query) for tensor in gradients[:3] if tensor is not None)


@kernel("_scaled_dot_product_flash_attention")
def _flash_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    debug_mask: bool = False,
    **options: Any,
) -> Any:
    tensors = (tensor.transpose(1, 2) for tensor in (query, key, value))
    lengths = query.size(2), key.size(2)
    rest = (None, None, *lengths, dropout, is_causal, debug_mask)
    output, log_sum, *others = _flash_forward(*tensors, *rest, **options)
    return output.transpose(1, 2), log_sum, None, None, *lengths, *others


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_sdpa_backward(*arguments: Any, **options: Any) -> Any:
    tensors = (tensor.transpose(1, 2) for tensor in arguments[:5])
    return tuple(tensor.transpose(1, 2) for tensor in _flash_backward(*tensors, *arguments[5:], **options))


# The memory-efficient kernel.


def _efficient(
    tensors: tuple[Tensor, ...], bias: Tensor | None, starts: tuple[Any, Any], mask_type: int, *rest: Any
) -> FusedAttention:
    query, key, value = map(_heads_first, tensors)
    is_packed = starts[0] is not None
    if is_packed and mask_type == _CAUSAL_FROM_START and not torch.equal(*starts):
        _refuse("_efficient_attention_forward", cu_seqlens_k=starts[1])
    by_window = mask_type == _CAUSAL_FROM_END or (is_packed and mask_type == _CAUSAL_FROM_START)
    window = _window(query, key, starts, None, 0 if by_window else None)
    if window is not None:
        bias = window if bias is None else bias + window
    return FusedAttention(query, key, value, bias, bool(mask_type) and not by_window, *rest)


@kernel("_efficient_attention_forward")
def _efficient_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    bias, query_starts, key_starts, longest_query, longest_key, dropout, mask_type = rest[:7]
    scale = options.pop("scale", None)
    _refuse("_efficient_attention_forward", **options)
    seed = _new_seed(query, dropout)
    starts = (query_starts, key_starts)
    output, log_sum = _efficient((query, key, value), bias, starts, mask_type, scale, dropout, seed).forward()
    output = output.transpose(1, 2).to(query.dtype).contiguous()
    padded = torch.nn.functional.pad(log_sum, (0, -log_sum.size(-1) % 32), value=math.inf)
    return output, padded, seed, seed.clone(), longest_query or query.size(1), longest_key or key.size(1)


@kernel("_efficient_attention_backward")
def _efficient_backward(gradient: Tensor, *rest: Any, **options: Any) -> Any:
    query, key, value, bias, output, query_starts, key_starts, _, _, log_sum, dropout, seed = rest[:12]
    mask_type, of_bias = rest[13:]
    starts = (query_starts, key_starts)
    attention = _efficient((query, key, value), bias, starts, mask_type, options.get("scale"), dropout, seed)
    log_sum = log_sum[..., : query.size(1)]
    gradients = attention.backward(_heads_first(gradient), _heads_first(output), log_sum, of_bias)
    return *(tensor.transpose(1, 2) for tensor in gradients[:3] if tensor is not None), gradients[3]


@kernel("_scaled_dot_product_efficient_attention")
def _efficient_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _wants_log_sum: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    tensors = (tensor.transpose(1, 2) for tensor in (query, key, value))
    rest = (bias, None, None, None, None, dropout, int(is_causal))
    output, *others = _efficient_forward(*tensors, *rest, **options)
    return output.transpose(1, 2), *others[:3]


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_sdpa_backward(gradient: Tensor | None, *rest: Any, scale: float | None = None) -> Any:
    if gradient is None:
        return None, None, None, None
    query, key, value, bias, output, log_sum, seed, _, dropout, wanted = rest[:10]
    attention = FusedAttention(query, key, value, bias, any(rest[10:]), scale, dropout, seed)
    return attention.backward(gradient, output, log_sum[..., : query.size(2)], of_bias=wanted[3])


# cuDNN's kernel.


@kernel("_scaled_dot_product_cudnn_attention")
def _cudnn_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _wants_log_sum: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    _debug_mask: bool = False,
    scale: float | None = None,
) -> Any:
    seed = _new_seed(query, dropout)
    output, log_sum = FusedAttention(query, key, value, bias, is_causal, scale, dropout, seed).forward()
    lengths = query.size(2), key.size(2)
    return _like_query(output, query), log_sum[..., None], None, None, *lengths, seed, seed.clone(), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_sdpa_backward(gradient: Tensor, *rest: Any, scale: float | None = None) -> Any:
    query, key, value, output, log_sum, seed, _, bias, _, _, _, _, dropout, is_causal = rest
    attention = FusedAttention(query, key, value, bias, is_causal, scale, dropout, seed)
    return attention.backward(gradient, output, log_sum.reshape(query.shape[:3]))[:3]
