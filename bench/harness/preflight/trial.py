"""The model by itself, and whether a second one can replay its passes."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bench.config.factories import factory_of, kind_of, user_code_errors
from bench.config.schema import PLUGGABLE, Config
from bench.errors import BadInput, format_error, listed
from bench.harness.preflight.backend import BackendTrial
from bench.harness.preflight.optimizer import try_recipe
from bench.harness.preflight.weighting import targets_to_weigh_by
from bench.harness.recipe import Reach, Recipe
from bench.harness.state.attributes import Attributes, lost_in
from bench.harness.state.model_copy import ModelCopy
from bench.harness.workloads.plan import Plan
from bench.harness.workloads.workload import Workload, take_device
from bench.parallel.backend import Backend
from bench.parallel.tensors import trainable
from bench.system.fork import in_child
from bench.system.gpus import visible_gpus
from bench.system.tensors import assign, is_dense
from bench.system.tensors.buffers import Buffers
from bench.system.tensors.fingerprints import fingerprints

# Whether the copy replays each pass. It skips some, as in a run, so that state which it cannot reach shows.
_PASSES = (True, False, False, True)
_RATE = 1e-4
# Traits that change how the model is built or run.
_START_AGAIN = {"builds_anew", "needs_one_dtype", "nondeterministic_op", "has_blocks"}
_MOST_NAMES = 3
# A GPU's kernels may vary, so there a repeated pass need only give the gradients' norms this closely.
_TOLERANCE_ON_GPUS = 0.05
_NO_SUCH_KERNEL = re.compile(r"(\S+) does not have a deterministic implementation")
_UNREPEATABLE = (
    "gives another gradient when a pass is repeated, so no step could be replayed. Look for randomness that "
    "no seed fixes, or state in a cache, a Python generator or a library's object; or use check=none."
)
_UNCOPYABLE = (
    "hands out the same layers each time it is called, and a copy of them gives another gradient, so no step "
    "could be replayed. Build the layers and their hooks inside the factory, or use check=none."
)


class _Found(NamedTuple):
    traits: dict[str, Any]  # of the architecture
    of_objective: dict[str, Any]
    reach: Reach
    code: dict[str, str | None]


def preflight(
    config: Config, workload: Workload, backend: Backend, recipe: Recipe, plan: Plan, gpu: str | None
) -> tuple[Workload, Recipe, dict[str, str | None]]:
    """`workload` and `recipe`, with what the trial showed; and the hash of each factory's module."""

    def trial(workload: Workload) -> _Found:
        take_device(config, workload, gpu)
        trial = _Preflight(config, workload, backend, recipe, plan)
        traits, objective = trial.traits(), trial.workload.objective
        found = {"keywords": objective.keywords, "targets": objective.targets}
        return _Found(traits, found, trial.reach, {factory.key: factory.sha256() for factory in factories})

    given = (factory_of(group, getattr(config, group), built_in=False) for group in PLUGGABLE)
    factories = [factory for factory in given if factory]
    if not (workload.is_external or factories or config.compile):
        return workload, recipe, {}
    for factory in factories if not visible_gpus() else ():
        factory.imported()  # once, for the trial and all ranks
    while True:
        try:
            traits, of_objective, reach, code = in_child(partial(trial, workload))
        except BadInput as error:
            lacking = _NO_SUCH_KERNEL.search(str(error))
            if workload.architecture.nondeterministic_op or not lacking:
                raise
            traits = {"nondeterministic_op": lacking[1]}
        workload = replace(workload, architecture=replace(workload.architecture, **traits))
        if traits.keys().isdisjoint(_START_AGAIN):
            objective = replace(workload.objective, **of_objective)
            return replace(workload, objective=objective), replace(recipe, reach=reach), code


@dataclass
class _Preflight:
    config: Config
    workload: Workload
    backend: Backend
    recipe: Recipe
    plan: Plan

    def __post_init__(self) -> None:
        self.batch = self.plan.step(0).batches[0]
        config, factory = self.config, self.config.model.factory
        self._name = f"model.factory={factory}" if factory else f"model={config.model.name}"
        self._with_loss = self._name + (
            f" with loss.factory={config.loss.factory}" if config.loss.factory else ""
        )
        self.workload.open()
        with user_code_errors(f"{self._name} cannot be built", "Mend that, or model.args"):
            self._model = self.workload.build_model(config.seed)
        _refuse_odd_parameters(self._name, self._model)
        self._parameters = list(self._model.parameters())
        objective = self.workload.objective.suited_to(self._model, self.workload.load(self.batch))
        self.workload = replace(self.workload, objective=objective)
        self._as_built = {p: p.detach().to("cpu", copy=True) for p in trainable(self._model)}
        self.reach = Reach.ELEMENT
        self._draws = self._writes = False
        self._arrivals = Counter[str]()  # the most in one backward pass

    def traits(self) -> dict[str, Any]:
        config, workload, model = self.config, self.workload, self._model
        attributes, copy = workload.attributes_of(model), None
        if config.check != "none" and workload.may_keep_state:
            with user_code_errors(
                f"{self._name} cannot be made a second time, for the replay", "Use check=none"
            ):
                copy = ModelCopy(model, attributes, workload, config.seed)
            if workload.architecture.builds_anew and not set(model.modules()).isdisjoint(
                m for m in copy.model.modules() if list(m.parameters())
            ):
                return {"builds_anew": False}  # and the second call may have changed the first model
        try:
            self._train(attributes, copy)
        except BadInput as error:
            types = {t.dtype for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()}
            if len(types) > 1 and isinstance(error.__cause__, RuntimeError) and "determin" not in str(error):
                return {"needs_one_dtype": True}
            raise
        if not workload.timeline:
            with self._blaming_the_model():
                workload.accuracy(model.eval(), min(2, len(workload.data.test)), True, lambda: None)
                model.train()
        self._restore_weights()
        with self._blaming_the_model():
            targets = targets_to_weigh_by(config, workload, model, self.batch)
        self.workload = workload = replace(workload, objective=replace(workload.objective, targets=targets))
        traits: dict[str, Any] = {
            "dropout": self._draws,
            "batch_norm": any(
                isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()
            ),
            "has_scalars": any(not parameter.dim() for parameter in trainable(model)),
            "writes_parameters": self._writes,
        }
        if self.recipe.optimizer_factory or self.recipe.scheduler_factory:
            self.reach = try_recipe(config, self.recipe, self.plan, self.backend.sharding, model)
            self._restore_weights()
        workload = replace(workload, architecture=replace(workload.architecture, **traits))
        trial = BackendTrial(config, workload, self.backend, self.recipe, self._name, self.plan)
        return traits | trial.traits(model, self._arrivals)

    def _restore_weights(self) -> None:
        for parameter, weight in self._as_built.items():
            assign(parameter, weight)

    def _train(self, attributes: Attributes, copy: ModelCopy | None) -> None:
        model, parameters = self._model, trainable(self._model)
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for number, is_replayed in enumerate(_PASSES if self.workload.may_keep_state else _PASSES[:1]):
            expected = self._replayed(copy, attributes, is_first=not number) if copy and is_replayed else []
            weights, arrivals = fingerprints(model.parameters()), list[str]()
            hooks = [
                parameter.register_hook(partial(lambda name, _: arrivals.append(name), name))  # noqa: B023
                for name, parameter in named.items()
                if parameter.requires_grad
            ]
            with self._blaming_the_model():
                self._draws |= self._backward(model)
            for hook in hooks:
                hook.remove()
            self._arrivals |= Counter(arrivals)
            self._refuse_odd_gradients(named)
            self._writes |= weights != fingerprints(model.parameters())
            for gradient, reason in expected:
                if isinstance(gradient, Exception) and reason in (_UNREPEATABLE, _UNCOPYABLE):
                    raise BadInput(
                        f"{self._with_loss} trains, but a second model that is given its state raises "
                        f"{format_error(gradient).rstrip('.')}. So no step could be replayed: use check=none."
                    )
                if not self._are_alike(gradient, self._gradient_of(model)):
                    raise BadInput(f"{self._with_loss} {reason}")
            torch.optim.SGD(parameters, _RATE).step()
            model.zero_grad()

    def _replayed(self, copy: ModelCopy, attributes: Attributes, is_first: bool) -> list[tuple[Any, str]]:
        """The coming pass's gradient, as the copy gives it in several ways, each with why it would differ."""
        buffers, snapshot = Buffers.of(self._model), attributes.snapshot()

        def gradient(change: Callable[[], None] = lambda: None) -> object:
            with copy.with_weights(self._parameters):
                copy.load(buffers, snapshot)
                change()
                try:
                    self._backward(copy.model)
                except Exception as error:  # if the model itself raises too, that is reported first
                    return error
            return self._gradient_of(copy.model)

        reason = _UNREPEATABLE if self.workload.architecture.builds_anew else _UNCOPYABLE
        found = [(gradient(), reason), (gradient(), reason)]
        if (
            is_first
            and self.workload.architecture.builds_anew
            and (names := attributes.differences(copy.attributes))
        ):
            reason = (
                f"builds another {_some(names)} each time under one seed, so the ranks would hold different "
                "models. Draw it from torch's, numpy's or Python's global generator, or make it a buffer."
            )
            found.append((gradient(lambda: copy.attributes.apply({})), reason))
        config = self.config
        changes = (
            attributes.changes(snapshot) if config.checkpoint_every or config.reduction == "exact" else {}
        )

        def resume() -> None:
            copy.attributes.apply({})
            copy.attributes.apply(changes)

        if names := lost_in(changes):
            key = "reduction=exact" if config.reduction == "exact" else "checkpoint_every"
            reason = (
                f"keeps state in {_some(names)}, which {key} would have to save or send, and cannot. Keep it "
                f"in numbers, tensors, lists or dicts, or leave {key} out."
            )
            found.append((gradient(resume), reason))
        return found

    def _gradient_of(self, model: nn.Module) -> Any:
        gradients = [parameter.grad for parameter in model.parameters()]
        if self.workload.device.name == "cpu":
            # A cache of random numbers would give the same gradient here, but be filled by one rank for all.
            return fingerprints([*gradients, self.workload.device.random_state()])
        return np.array([0 if gradient is None else float(gradient.norm()) for gradient in gradients])

    def _are_alike(self, replayed: Any, seen: Any) -> bool:
        if isinstance(replayed, np.ndarray):
            allowed = _TOLERANCE_ON_GPUS * np.linalg.norm(seen)
            return not np.linalg.norm(replayed - seen) > allowed
        return not isinstance(replayed, Exception) and replayed == seen

    def _backward(self, model: Callable[..., Any]) -> bool:
        """Returns whether it drew random numbers."""
        workload, batch = self.workload, self.batch
        tensors = workload.on_device(workload.load(batch))
        workload.seed(batch.seed)
        before = workload.device.random_state()
        loss = workload.loss(model, tensors)
        if not isinstance(loss, Tensor) or loss.dim():
            found = f"of shape {list(loss.shape)}" if isinstance(loss, Tensor) else kind_of(loss)
            raise TypeError(
                f"the loss is {found}, and must be a tensor of one number: the mean over the samples"
            )
        loss.backward()
        return not torch.equal(before, workload.device.random_state())

    def _blaming_the_model(self) -> Any:
        fix = "Mend that"
        if self.workload.architecture.needs_one_dtype or self.config.dtype != "float32":
            fix += f". Its floating-point parameters and buffers were cast to dtype={self.config.dtype}"
        return user_code_errors(f"{self._with_loss} failed on dataset={self.config.dataset.name}", fix)

    def _refuse_odd_gradients(self, as_built: dict[str, nn.Parameter]) -> None:
        for path, parameter in self._model.named_parameters():
            if parameter.requires_grad and parameter is not as_built.get(path):
                raise BadInput(
                    f"{self._name} makes {path} trainable in its forward pass, when no optimizer or backend "
                    "can learn of it. Return it from the factory with requires_grad=True."
                )
            if parameter.grad is not None and parameter.grad.is_sparse:
                raise BadInput(f"{self._name} gives {path} a sparse gradient. Use sparse=False.")


def _refuse_odd_parameters(name: str, model: nn.Module) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise BadInput(f"{name} is wrapped in {type(model).__name__}. Return the plain model.")
    if not trainable(model):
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


def _some(names: Sequence[str]) -> str:
    return listed(names[:_MOST_NAMES])
