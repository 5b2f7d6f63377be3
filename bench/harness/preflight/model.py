"""The model by itself: whether it trains, and whether a second one can replay its passes.

A verdict rests on a replay, in which a copy is given the model's state and repeats its pass. So a model that
a copy cannot follow is refused here with the reason, and is not found `different` later.
"""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.config.factories import kind_of, user_code_errors
from bench.errors import BadInput, format_error, listed
from bench.harness.model_copy import ModelCopy
from bench.harness.preflight.child import StartAgain, Trial
from bench.harness.state.attributes import Attributes, Changes, lost_in
from bench.harness.workloads.objective import keywords_for
from bench.harness.workloads.rows import declared_sparse
from bench.probe.private.modules import is_batch_norm
from bench.system.tensors import fingerprints, is_dense, named_trainable
from bench.system.tensors.buffers import Buffers

# Whether the copy replays each pass. It skips some, as in a run, so that state which it cannot reach shows.
_PASSES = (True, False, False, True)
_RATE = 1e-4
_MOST_NAMES = 3
# A GPU's kernels may vary, so there a repeated pass need only give the gradients' norms this closely.
_TOLERANCE_ON_GPUS = 0.05
_UNREPEATABLE = (
    "gives another gradient when a pass is repeated, so no step could be replayed. Look for randomness that "
    "no seed fixes, or state in a cache, a Python generator or a library's object; or use check=none."
)
_UNCOPYABLE = (
    "hands out the same layers each time it is called, and a copy of them gives another gradient, so no step "
    "could be replayed. Build the layers and their hooks inside the factory, or use check=none."
)

# What a copy made of a pass, which is its gradient or an exception, and the reason to give if that is wrong.
Replays = list[tuple[Any, str]]


def build_model(trial: Trial) -> nn.Module:
    """Build the model, refuse parameters that no backend takes, and learn how a batch is passed to it."""
    name = trial.name
    with user_code_errors(f"{name} cannot be built", "Mend that, or model.args"):
        model = trial.workload.build_model(trial.config.seed)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise BadInput(f"{name} is wrapped in {type(model).__name__}. Return the plain model.")
    if not named_trainable(model):
        raise BadInput(
            f"{name} has no trainable parameter. Give it one, as an attribute or in an nn.ModuleList."
        )
    for path, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise BadInput(f"{name} leaves {path} without a shape. Call the model once before returning it.")
        if parameter.requires_grad and parameter.is_complex():
            raise BadInput(f"{name} has the complex parameter {path}. Keep it as two real ones.")
        if parameter.requires_grad and not is_dense(parameter):
            raise BadInput(f"{name} has the sparse parameter {path}. Keep it dense, with a mask.")
    trial.learn_of_objective(keywords=keywords_for(model, trial.workload.load(trial.first_batch)))
    return model


def try_training(trial: Trial, model: nn.Module) -> None:
    """Train and test the model briefly, and learn what it is like."""
    attributes = trial.workload.attributes_of(model)
    copy = _copy_for_replays(trial, model, attributes)
    try:
        _train(trial, model, attributes, copy)
    except BadInput as error:
        types = {t.dtype for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()}
        may_be_types = isinstance(error.__cause__, RuntimeError) and "determin" not in str(error)
        if len(types) > 1 and may_be_types and not trial.workload.architecture.needs_one_dtype:
            raise StartAgain({"needs_one_dtype": True}) from error
        raise
    if not trial.workload.timeline:
        with trial.blaming_the_model():
            trial.test(model, model)
    trial.learn(
        batch_norm=any(map(is_batch_norm, model.modules())),
        has_scalars=any(parameter.dim() == 0 for parameter in named_trainable(model).values()),
    )


def _copy_for_replays(trial: Trial, model: nn.Module, attributes: Attributes) -> ModelCopy | None:
    if trial.config.check == "none" or not trial.workload.may_keep_state:
        return None
    with user_code_errors(f"{trial.name} cannot be made a second time, for the replay", "Use check=none"):
        copy = ModelCopy(model, attributes, trial.workload, trial.config.seed)
    layers = {module for module in copy.model.modules() if list(module.parameters())}
    if trial.workload.architecture.builds_anew and not layers.isdisjoint(model.modules()):
        raise StartAgain({"builds_anew": False})  # The second call may also have changed the first model.
    return copy


def _train(trial: Trial, model: nn.Module, attributes: Attributes, copy: ModelCopy | None) -> None:
    """Make a few steps on one micro-batch. The copy goes first, while the model still has the old state."""
    workload = trial.workload
    parameters = list(model.parameters())
    named = named_trainable(model)
    workload.seed(trial.first_batch.seed)
    undrawn = workload.device.random_state()
    draws = writes = False
    sparse_axes: dict[str, set[int]] = {}  # of each gradient that was seen. A dense one has none.
    for number, is_replayed in enumerate(_PASSES if workload.may_keep_state else _PASSES[:1]):
        replays = []
        if copy and is_replayed:
            replays = _replays(trial, model, parameters, attributes, copy, is_first=number == 0)
        weights = fingerprints(model.parameters())
        _checked_backward(trial, model, named)
        for name, parameter in named.items():
            if parameter.grad is not None:
                sparse_axes.setdefault(name, set()).add(parameter.grad.sparse_dim())
        draws |= not torch.equal(undrawn, workload.device.random_state())
        writes |= weights != fingerprints(model.parameters())
        _compare(trial, model, replays)
        torch.optim.SGD(named.values(), _RATE).step()
        model.zero_grad()
    trial.learn(dropout=draws, writes_parameters=writes, sparse=_sparse_gradients(trial, model, sparse_axes))


def _sparse_gradients(trial: Trial, model: nn.Module, seen: dict[str, set[int]]) -> dict[str, int]:
    """Return each sparse gradient's sparse axes. A table that no pass has used yet is taken at its word."""
    declared = declared_sparse(model)
    found = {}
    for name in named_trainable(model):
        axes = seen.get(name, {int(name in declared)})
        if len(axes) > 1:
            raise BadInput(
                f"{trial.name} gives {name} a sparse gradient only in some passes. Use sparse=False."
            )
        if max(axes):
            found[name] = max(axes)
    return found


def _backward(trial: Trial, model: nn.Module) -> None:
    loss = trial.loss(model)
    if not isinstance(loss, Tensor) or loss.dim():
        found = f"of shape {list(loss.shape)}" if isinstance(loss, Tensor) else kind_of(loss)
        raise TypeError(f"the loss is {found}, and must be a tensor of one number: the mean over the samples")
    loss.backward()


def _checked_backward(trial: Trial, model: nn.Module, as_built: dict[str, nn.Parameter]) -> None:
    """Run a pass, and refuse gradients that the run could not take."""
    arrivals = Counter[str]()  # Reentrant checkpoints may give a parameter several gradients.
    with ExitStack() as hooks, trial.blaming_the_model():
        for name, parameter in as_built.items():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(lambda _, name=name: arrivals.update([name])))
        _backward(trial, model)
    for path, parameter in model.named_parameters():
        if parameter.requires_grad and parameter is not as_built.get(path):
            raise BadInput(
                f"{trial.name} makes {path} trainable in its forward pass, when no optimizer or backend "
                "can learn of it. Return it from the factory with requires_grad=True."
            )
    twice = [name for name, count in arrivals.items() if count > 1]
    needs_norms = trial.recipe.needs_norms
    if twice and (needs_norms or (trial.backend.overlaps and trial.backend_gets_model)):
        config = trial.config
        who = f"lr_scaling={config.lr_scaling}" if needs_norms else f"backend={config.backend.name}"
        raise BadInput(
            f"{trial.name} gives {twice[0]} its gradient in several parts, and {who} would take the "
            "first for the whole. Checkpoint the layers that share it with use_reentrant=False."
        )


def _replays(
    trial: Trial,
    model: nn.Module,
    parameters: list[nn.Parameter],
    attributes: Attributes,
    copy: ModelCopy,
    is_first: bool,
) -> Replays:
    """Have the copy make the coming pass in each way that the run will rely on."""
    config = trial.config
    builds_anew = trial.workload.architecture.builds_anew
    buffers = Buffers.of(model)
    snapshot = attributes.snapshot()

    def gradient(*changes: Changes) -> object:
        """Give the copy the model's state, or the state that these changes since its building leave."""
        with copy.with_weights(parameters):
            copy.load(buffers, snapshot)
            for change in changes:
                copy.attributes.apply(change)
            try:
                _backward(trial, copy.model)
            except Exception as error:  # If the model itself raises too, that is reported first.
                return error
        return _gradient_of(trial, copy.model)

    reason = _UNREPEATABLE if builds_anew else _UNCOPYABLE
    replays = [(gradient(), reason), (gradient(), reason)]
    # Each rank builds its own model, so whatever differs between two builds must not matter.
    unlike = attributes.differences(copy.attributes) if is_first and builds_anew else []
    if unlike:
        reason = (
            f"builds another {listed(unlike[:_MOST_NAMES])} each time under one seed, so the ranks would "
            "hold different models. Draw it from torch's, numpy's or Python's global generator, or make it a "
            "buffer."
        )
        replays.append((gradient({}), reason))
    # Nor must whatever a checkpoint, or the exchange of an exact run, would lose.
    saved = attributes.changes(snapshot) if config.checkpoint_every or config.reduction == "exact" else {}
    lost = lost_in(saved)
    if lost:
        key = "reduction=exact" if config.reduction == "exact" else "checkpoint_every"
        reason = (
            f"keeps state in {listed(lost[:_MOST_NAMES])}, which {key} would have to save or send, and "
            f"cannot. Keep it in numbers, tensors, lists or dicts, or leave {key} out."
        )
        replays.append((gradient({}, saved), reason))
    return replays


def _gradient_of(trial: Trial, model: nn.Module) -> Any:
    """Sum up a model's gradient: by every bit on the CPU, and by each tensor's norm on a GPU."""
    gradients = [parameter.grad for parameter in model.parameters()]
    if trial.workload.device.name == "cpu":
        # A cache of random numbers would give the same gradient here, but be filled by one rank for all.
        return fingerprints([*gradients, trial.workload.device.random_state()])
    return np.array([0 if gradient is None else float(gradient.to_dense().norm()) for gradient in gradients])


def _compare(trial: Trial, model: nn.Module, replays: Replays) -> None:
    """Refuse the model if a replay did not give the gradient that it has now."""
    seen: Any = _gradient_of(trial, model) if replays else None
    for replayed, reason in replays:
        if isinstance(replayed, Exception) and reason in (_UNREPEATABLE, _UNCOPYABLE):
            raise BadInput(
                f"{trial.name_with_loss} trains, but a second model that is given its state raises "
                f"{format_error(replayed).rstrip('.')}. So no step could be replayed: use check=none."
            )
        if isinstance(replayed, np.ndarray):
            differs = np.linalg.norm(replayed - seen) > _TOLERANCE_ON_GPUS * np.linalg.norm(seen)
        else:
            differs = isinstance(replayed, Exception) or replayed != seen
        if differs:
            raise BadInput(f"{trial.name_with_loss} {reason}")
