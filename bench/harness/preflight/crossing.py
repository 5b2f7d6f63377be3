"""Whether a model's forward pass can be stopped before each use of a weight, and still give the same bits.

Each weight is made NaN until its guard is reached, so a use that no guard sees spoils the gradient.
"""

import itertools
import threading
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from bench.errors import format_error
from bench.harness.preflight.child import in_trial
from bench.harness.spec import TrainSpec
from bench.harness.workloads.plan import MicroBatch
from bench.parallel.crossing import guards
from bench.parallel.gradients import trainable
from bench.probe.private.compiler import frames_compiled
from bench.probe.private.optimizers import step_hooks
from bench.system.tensors.fingerprints import fingerprints

_PASSES = 3
_UNSEEN = "the model reads a weight unseen, as through a view, TorchScript or a kernel of its own"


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
        return "the optimizer has hooks, which would run for each bucket"
    try:
        optimizer.step()
    except Exception as error:
        return f"the optimizer fails without a gradient, as in an unused bucket ({format_error(error)})"
    return None


def _obstacle_in_passes(spec: TrainSpec) -> str | None:
    compiled_before = frames_compiled()
    plain = _TrialPasses(spec, is_guarded=False).run()
    if frames_compiled() > compiled_before:
        return "the model compiles itself, which hides when it uses a weight"
    try:
        guarded = _TrialPasses(spec, is_guarded=True).run()
    except Exception as error:  # as autograd does, if a weight that it has saved is restored only later
        return (
            "the model reads a weight unseen, or where no update can run, as inside torch.func "
            f"({format_error(error)})"
        )
    if len(guarded.places) > 1:
        return "the model uses its weights in threads or CUDA streams of its own"
    if plain.is_finite and not guarded.is_finite:
        return _UNSEEN
    # A model that does not repeat its own bits has none to keep.
    if guarded.results == plain.results or _TrialPasses(spec, False).run().results != plain.results:
        return None
    return "torch computes this model otherwise while weights are awaited, as it does attention in eval()"


@dataclass
class _TrialPasses:
    """Runs the first micro-batches through a fresh model, and keeps what came of them."""

    spec: TrainSpec
    is_guarded: bool
    is_finite: bool = True
    results: list[int | None] = field(default_factory=list)  # fingerprints of the losses and gradients
    places: set[object] = field(default_factory=set)  # where weights were first used

    def run(self) -> "_TrialPasses":
        model = _build_model(self.spec)
        self._note_place()
        batches = itertools.chain.from_iterable(step.batches for step in self.spec.plan.steps())
        for batch in itertools.islice(batches, 1 + _PASSES):
            # As in a run, whatever the model sets up in its first pass meets no guard.
            if self.is_guarded and self.results:
                self._guard(model)
            self._pass(model, batch)
        return self

    def _pass(self, model: nn.Module, batch: MicroBatch) -> None:
        workload = self.spec.workload
        parameters = trainable(model)
        targets = workload.objective.targets
        tensors = workload.load(batch)
        tensors = workload.on_device(targets.with_finite_loss(tensors) if targets else tensors)
        workload.seed(batch.seed)
        loss = workload.loss(model, tensors)
        guards.use(parameters)
        loss.backward()
        results = [loss, *(parameter.grad for parameter in parameters if parameter.grad is not None)]
        model.zero_grad()
        self.is_finite &= all(bool(result.isfinite().all()) for result in results)
        self.results += fingerprints(results)

    def _guard(self, model: nn.Module) -> None:
        """Make each weight NaN until its guard is set off."""
        for parameter in trainable(model):
            restore = partial(self._restore, parameter, parameter.detach().to("cpu", copy=True))
            parameter.detach().fill_(torch.nan)
            guards.guard([parameter], restore)

    def _restore(self, parameter: Tensor, weight: Tensor) -> None:
        self._note_place()
        with torch.no_grad():
            parameter.copy_(weight)

    def _note_place(self) -> None:
        self.places.add((threading.get_ident(), self.spec.workload.device.stream()))
