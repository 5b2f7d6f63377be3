"""Whether a model's forward pass can be stopped before each use of a weight, and still give the same bits.

Each weight is made NaN until its guard is reached, so a use that no guard sees spoils the gradient.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.errors import format_error
from bench.harness.preflight.child import in_trial
from bench.harness.spec import TrainSpec
from bench.parallel.crossing import guards
from bench.parallel.crossing.aside import run_aside
from bench.parallel.gradients import trainable
from bench.probe.private.compiler import frames_compiled
from bench.probe.private.optimizers import step_hooks
from bench.system.tensors import fingerprints

_PASSES = 4


class _Passes(NamedTuple):
    """What came of the run's first micro-batches on a fresh model."""

    results: list[int | None]  # fingerprints of the losses and gradients
    is_finite: bool
    streams: set[object]  # in which weights were first used


def obstacle_in_model(spec: TrainSpec, gpu: str | None) -> str | None:
    """Try the user's model and optimizer in a child, and return why they cannot cross, if they cannot."""
    return in_trial(
        spec.config, spec.workload, gpu, lambda: _obstacle_in_update(spec) or _obstacle_in_passes(spec)
    )


def _build_model(spec: TrainSpec) -> nn.Module:
    return spec.workload.unpaced(spec.workload.build_model(spec.config.seed))


def _obstacle_in_update(spec: TrainSpec) -> str | None:
    model = _build_model(spec)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not guards.can_guard(parameter):
            return f"{name} is not a plain nn.Parameter"
    optimizer = spec.recipe.build_optimizer(model)
    if step_hooks(optimizer):
        return "the optimizer has hooks, which may read the whole gradient or the new weights"
    try:
        optimizer.step()
    except Exception as error:
        return f"the optimizer fails without a gradient, as in an unused bucket ({format_error(error)})"
    return None


def _obstacle_in_passes(spec: TrainSpec) -> str | None:
    compiled_before = frames_compiled()
    plain = _passes(spec, is_guarded=False)
    if frames_compiled() > compiled_before:
        return "the model compiles itself, which hides when it uses a weight"
    try:
        guarded = _passes(spec, is_guarded=True)
    except Exception as error:  # as autograd does, if a weight that it has saved is restored only later
        return f"the model reads a weight unseen ({format_error(error)})"
    if len(guarded.streams) > 1:
        return "the model uses its weights in CUDA streams of its own"
    if plain.is_finite and not guarded.is_finite:
        return "the model reads a weight unseen, as through a view or TorchScript"
    # A model that does not repeat its own bits has none to keep.
    if guarded.results == plain.results or _passes(spec, is_guarded=False).results != plain.results:
        return None
    return "torch computes this model otherwise while weights are awaited"


def _passes(spec: TrainSpec, is_guarded: bool) -> _Passes:
    model = _build_model(spec)
    device = spec.workload.device
    stream: Any = device.stream()
    streams = {stream}

    def restore(weight: Tensor, parameter: Tensor) -> None:
        streams.add(device.stream())
        run_aside(lambda: parameter.detach().copy_(weight), stream)

    results: list[int | None] = []
    is_finite = True
    for number, batch in enumerate(spec.plan.first_batches(_PASSES)):
        parameters = trainable(model)
        if is_guarded and number > 0:  # As in a run, what the model sets up in its first pass meets no guard.
            for parameter in parameters:
                weight = parameter.detach().to("cpu", copy=True)
                parameter.detach().fill_(torch.nan)
                guards.guard([parameter], partial(restore, weight), guards.owners_in(model))
        loss = spec.workload.forward(model, batch)
        guards.use(parameters)
        loss.backward()
        tensors = [loss, *(parameter.grad for parameter in parameters if parameter.grad is not None)]
        model.zero_grad()
        is_finite &= all(bool(tensor.to_dense().isfinite().all()) for tensor in tensors)
        results += fingerprints(tensors)
    return _Passes(results, is_finite, streams)
