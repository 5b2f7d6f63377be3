"""Recurrent layers.

torch talks to cuDNN before it reaches any operation that could be replaced. So a layer takes the path that
torch has for a GPU without cuDNN, a fused cell for each position, and the cells are written out here.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.probe.private import dispatcher
from bench.simulator.kernels.table import kernel, library, wide


def _layer(name: str, *arguments: Any) -> Any:
    with dispatcher.cudnn_disabled():
        return dispatcher.composite_kernel(name)(*arguments)


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    for _name in (f"{_kind}.input", f"{_kind}.data"):
        for _key in ("AutogradCUDA", "CUDA"):  # Inference mode skips the first.
            dispatcher.replace_kernel(library, _name, _key, partial(_layer, _name))


@kernel("_cudnn_rnn_flatten_weight")
def _flatten(weights: list[Tensor], *_: Any) -> Tensor:
    """Make a layer's weights views of one buffer, as they are on a GPU."""
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return wide(gates) if bias is None else wide(gates) + bias


@kernel("_thnn_fused_lstm_cell")
def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return the new hidden state, the new cell state, and the four gates for the backward pass."""
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    enter, forget, candidate, leave = gates.unsafe_chunk(4, dim=1)
    new_cell = forget.sigmoid_() * cell + enter.sigmoid_() * candidate.tanh_()
    return (leave.sigmoid_() * new_cell.tanh()).to(cell.dtype), new_cell.to(cell.dtype), gates.to(cell.dtype)


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the gates before their activations, of the old cell state, and of a bias."""
    enter, forget, candidate, leave = wide(gates).chunk(4, dim=1)
    squashed = wide(new_cell).tanh()
    of_hidden = torch.zeros_like(squashed) if of_hidden is None else wide(of_hidden)
    total = _biased(of_hidden * leave * (1 - squashed**2), of_cell)
    parts = [
        total * candidate * enter * (1 - enter),
        total * cell * forget * (1 - forget),
        total * enter * (1 - candidate**2),
        of_hidden * squashed * leave * (1 - leave),
    ]
    of_gates = torch.cat(parts, dim=1).to(gates.dtype)
    return of_gates, (total * forget).to(cell.dtype), of_gates.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the new hidden state, and five tensors in one for the backward pass."""
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    saved = torch.cat([reset, update, new, wide(hidden), hidden_new], dim=1)
    return (new + update * (hidden - new)).to(hidden.dtype), saved.to(hidden.dtype)


@kernel("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(gradient: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    """Return the gradients of the five arguments of `_gru_cell`."""
    reset, update, new, hidden, hidden_new = wide(saved).chunk(5, dim=1)
    of_new = gradient * (1 - update) * (1 - new**2)
    of_reset = of_new * hidden_new * reset * (1 - reset)
    of_update = gradient * (hidden - new) * update * (1 - update)
    of_input = torch.cat([of_reset, of_update, of_new], dim=1).to(saved.dtype)
    of_hidden = torch.cat([of_reset, of_update, of_new * reset], dim=1).to(saved.dtype)
    of_biases = (of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None)
    return of_input, of_hidden, (gradient * update).to(saved.dtype), *of_biases
