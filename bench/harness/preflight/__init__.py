"""Trials of code that is not ours, before any rank starts.

They run in a child, so that a mistake in that code is bad input and no failed run. They also find out what
the harness must know of it, such as whether the model draws random numbers.

    child         `in_trial`, which makes the child, and the `Trial` that the others share
    model         the model by itself, and whether a second one can replay its passes
    sparse        what the run must be like if the model has sparse gradients
    weighting     whether the loss is a mean over samples or over targets
    optimizer     the user's optimizer and scheduler
    backend       the model under the backend, on one rank
    crossing      whether the forward pass can wait for each weight
"""

import re
from dataclasses import replace
from functools import partial

from bench.config.factories import Factory, factory_of
from bench.config.schema import PLUGGABLE, Config
from bench.errors import BadInput
from bench.harness.preflight.backend import try_backend
from bench.harness.preflight.child import StartAgain, Trial, in_trial
from bench.harness.preflight.model import build_model, try_training
from bench.harness.preflight.optimizer import try_recipe
from bench.harness.preflight.sparse import try_sparse
from bench.harness.preflight.weighting import targets_to_weigh_by
from bench.harness.recipe import Reach, Recipe
from bench.harness.workloads.models import Architecture
from bench.harness.workloads.objective import Objective
from bench.harness.workloads.plan import Plan
from bench.harness.workloads.workload import Workload
from bench.parallel.registry import Backend
from bench.system.gpus import visible_gpus
from bench.system.tensors import assign, named_trainable

_NO_SUCH_KERNEL = re.compile(r"(\S+) does not have a deterministic implementation")

Hashes = dict[str, str | None]


def preflight(
    config: Config, workload: Workload, backend: Backend, recipe: Recipe, plan: Plan, gpu: str | None
) -> tuple[Workload, Recipe, Hashes]:
    """Return `workload` and `recipe` with what the trials showed, and the hash of each factory's module."""
    given = (factory_of(group, getattr(config, group), built_in=False) for group in PLUGGABLE)
    factories = [factory for factory in given if factory]
    if not (workload.is_external or factories or config.compile):
        return workload, recipe, {}
    if not visible_gpus():
        for factory in factories:
            factory.imported()  # The trials and all ranks then inherit the module.
    trial = Trial(config, workload, backend, recipe, plan)
    while True:
        try:
            found = in_trial(config, trial.workload, gpu, partial(_try_everything, trial, factories))
            break
        except StartAgain as again:
            trial.learn(**again.args[0])
        except BadInput as error:
            lacking = _NO_SUCH_KERNEL.search(str(error))
            if trial.workload.architecture.nondeterministic_op or not lacking:
                raise
            trial.learn(nondeterministic_op=lacking[1])
    architecture, objective, reach, code = found
    workload = replace(workload, architecture=architecture, objective=objective)
    return workload, replace(recipe, reach=reach), code


def _try_everything(trial: Trial, factories: list[Factory]) -> tuple[Architecture, Objective, Reach, Hashes]:
    """Make all trials. The result holds none of the user's objects, which the launcher must not load."""
    model = build_model(trial)
    as_built = {p: p.detach().to("cpu", copy=True) for p in named_trainable(model).values()}

    def restore_weights() -> None:
        for parameter, weight in as_built.items():
            assign(parameter, weight)

    try_training(trial, model)
    if trial.workload.architecture.sparse:
        try_sparse(trial, model)
    restore_weights()
    with trial.blaming_the_model():
        trial.learn_of_objective(targets=targets_to_weigh_by(trial, model))
    reach = Reach.ELEMENT
    if trial.recipe.optimizer_factory or trial.recipe.scheduler_factory:
        reach = try_recipe(trial, model)
        restore_weights()
    try_backend(trial, model)
    code = {factory.key: factory.sha256() for factory in factories}
    return trial.workload.architecture, replace(trial.workload.objective, made=[]), reach, code
