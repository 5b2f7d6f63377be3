"""The normalizations that only a GPU has: cuDNN's batch norm, the parts of SyncBatchNorm, and RMSNorm's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench.probe.private.dispatcher import operation
from bench.simulator.kernels.table import kernel, wide


@kernel("cudnn_batch_norm")
def _cudnn_batch_norm(values: Tensor, *rest: Any) -> Any:
    return *torch.native_batch_norm(values, *rest), values.new_empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(values: Tensor, gradient: Tensor, weight: Tensor, *rest: Any) -> Any:
    """torch calls this only for a layer in training, which has no use for its running statistics."""
    _, _, mean, inverse_deviation, epsilon, _ = rest
    backward = operation("native_batch_norm_backward")
    return backward(gradient, values, weight, None, None, mean, inverse_deviation, True, epsilon, [True] * 3)


def _all_but_channels(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _by_channel(vector: Tensor, values: Tensor) -> Tensor:
    """Shape a vector with a number for each channel so that it broadcasts over a batch."""
    return wide(vector).reshape(-1, *[1] * (values.dim() - 2))


@kernel("batch_norm_stats")
def _statistics(values: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(wide(values), _all_but_channels(values), correction=0)
    return mean, (variance + epsilon).rsqrt()


@kernel("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
def _joined_statistics(
    _values: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    epsilon: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    """Join the ranks' statistics, a row for each, into the whole batch's, and update the running ones."""
    means = wide(means)
    sizes = torch.as_tensor(counts, dtype=means.dtype, device=means.device).expand(len(means))[:, None]
    total = sizes.sum()
    mean = (sizes * means).sum(0) / total
    squares = (sizes * (wide(inverse_deviations) ** -2 - epsilon + (means - mean) ** 2)).sum(0)
    for running, latest in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:  # Through `data`, since the real kernel leaves the version as it is.
            running.data.copy_((1 - momentum) * wide(running) + momentum * latest)
    return mean, (squares / total + epsilon).rsqrt()


@kernel("batch_norm_elemt")
def _normalize(
    values: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    _: float,
) -> Tensor:
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    result = (wide(values) - _by_channel(mean, values)).mul_(_by_channel(factor, values))
    if bias is not None:
        result += _by_channel(bias, values)
    return result.to(values.dtype)


@kernel("batch_norm_backward_reduce")
def _gradient_sums(
    gradient: Tensor,
    values: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    *wanted: bool,
) -> Any:
    """Return the two sums that the ranks exchange, and this rank's gradients of the weight and the bias."""
    gradient = wide(gradient)
    plain = gradient.sum(_all_but_channels(values))
    centred = (gradient * (wide(values) - _by_channel(mean, values))).sum(_all_but_channels(values))
    dtype = plain.dtype if weight is None else weight.dtype
    return (
        plain if wanted[0] else None,
        centred if wanted[0] else None,
        (centred * inverse_deviation).to(dtype) if wanted[1] else None,
        plain.to(dtype, copy=True) if wanted[2] else None,
    )


@kernel("batch_norm_backward_elemt")
def _input_gradient(
    gradient: Tensor,
    values: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _by_channel(inverse_deviation**2 * centred_sum / total, values)
    through_statistics = (wide(values) - _by_channel(mean, values)) * slope + _by_channel(
        plain_sum / total, values
    )
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    return (wide(gradient) - through_statistics).mul_(_by_channel(factor, values)).to(values.dtype)


@kernel("_fused_rms_norm_backward")
def _rms_norm_backward(
    gradient: Tensor,
    values: Tensor,
    shape: Sequence[int],
    inverse_rms: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normalized = wide(values) * inverse_rms
    gradient = wide(gradient)
    for_values = for_weight = None
    if wanted[0]:
        weighted = gradient if weight is None else gradient * weight
        along = (weighted * normalized).mean(list(range(-len(shape), 0)), keepdim=True)
        for_values = ((weighted - normalized * along) * inverse_rms).to(values.dtype)
    if wanted[1] and weight is not None:
        for_weight = (gradient * normalized).sum_to_size(weight.shape).to(weight.dtype)
    return for_values, for_weight
