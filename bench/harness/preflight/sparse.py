"""Whether the run's backend, keys and optimizer can take the model's sparse gradients."""

import torch
from torch import Tensor, nn

from bench.errors import BadInput, Inapplicable, format_error, listed
from bench.harness.preflight.child import Trial
from bench.parallel.registry import BACKENDS
from bench.system.tensors import named_trainable

_ROWS = 8


def try_sparse(trial: Trial, model: nn.Module) -> None:
    """Refuse what cannot work with the sparse gradients. This spoils the model's weights."""
    config, recipe = trial.config, trial.recipe
    has_sparse = f"{trial.name} gives {next(iter(trial.workload.architecture.sparse))} a sparse gradient"
    if not trial.backend.takes_sparse:
        able = ", ".join(name for name, backend in BACKENDS.items() if backend.takes_sparse)
        raise Inapplicable(
            f"{has_sparse}, which backend={config.backend.name} cannot send. Use sparse=False, or {able}."
        )
    no_norm = "takes the norms of dense ones only"
    reasons = {
        "reduction=exact sums only dense ones": config.reduction == "exact",
        f"backend.compression={config.backend.compression} shortens only dense ones": (
            config.backend.compression != "none"
        ),
        "paced=true would send the whole table in its place": config.paced,
        "autocast=float16 checks only dense ones for overflow": config.autocast == "float16",
        f"clip={config.clip} {no_norm}": config.clip is not None,
        f"adaptive_batch=true {no_norm}": config.adaptive_batch,
        f"statistics={config.statistics} {no_norm}": config.statistics != "needed",
        f"lr_scaling={config.lr_scaling} {no_norm}": recipe.needs_norms,
    }
    for reason, applies in reasons.items():
        if applies:
            raise Inapplicable(f"{has_sparse}, and {reason}. Leave that out, or use sparse=False.")

    optimizer = recipe.build_optimizer(model)
    try:
        for _ in range(2):  # The first update only sets up a momentum.
            give_random_gradients(trial, model)
            optimizer.step()
    except Exception as error:
        able = listed(["SGD without weight decay", "Adagrad", "SparseAdam (if all gradients are sparse)"])
        raise BadInput(
            f"{has_sparse}, and {type(optimizer).__name__} failed in step() with "
            f"{format_error(error).rstrip('.')}. {able} take such gradients. Use one, or sparse=False."
        ) from error
    model.zero_grad()


def give_random_gradients(trial: Trial, model: nn.Module) -> None:
    """Give each trainable parameter a gradient of the kind that it has in training."""
    sparse = trial.workload.architecture.sparse
    for name, parameter in named_trainable(model).items():
        parameter.grad = (
            _some_rows(parameter, sparse[name]) if name in sparse else torch.randn_like(parameter)
        )


def _some_rows(parameter: Tensor, axes: int) -> Tensor:
    indices = torch.stack([torch.randint(length, [_ROWS]) for length in parameter.shape[:axes]])
    values = torch.randn(_ROWS, *parameter.shape[axes:], dtype=parameter.dtype)
    rows = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    return rows.coalesce().to(parameter.device)
