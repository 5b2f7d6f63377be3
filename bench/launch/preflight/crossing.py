"""Whether a model's forward pass can be stopped before each use of a weight.

Each weight is made NaN until its guard is reached, so a use that no guard sees spoils the gradient.
"""

import itertools
from functools import partial

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

from bench.backends.crossing import guards
from bench.backends.tensors import trainable
from bench.launch.placement import take_device
from bench.launch.spec import RunSpec
from bench.system.fork import in_child
from bench.workloads.plan import MicroBatch
from bench.workloads.workload import Workload

_PASSES = 3
_UNSEEN = "the model reads a weight unseen, as through a view, TorchScript or a kernel of its own"


def obstacle_in_model(spec: RunSpec, gpu: str | None) -> str | None:
    return in_child(partial(_obstacle, spec, gpu))


def _obstacle(spec: RunSpec, gpu: str | None) -> str | None:
    workload = spec.workload
    take_device(spec.config, workload, gpu)
    workload.open()
    model = workload.unpaced(workload.build_model(spec.config.seed))
    optimizer = spec.recipe.build_optimizer(model)
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimizer has hooks, which would run for each bucket"
    if odd := [name for name, p in model.named_parameters() if p.requires_grad and not guards.can_guard(p)]:
        return f"{odd[0]} is not a plain nn.Parameter"
    batches = itertools.chain.from_iterable(step.batches for step in spec.plan.steps())
    first, *others = itertools.islice(batches, 1 + _PASSES)
    counters.clear()
    is_finite = _GuardedPass(workload, model).is_finite(first)
    if counters["frames"]:
        return "the model compiles itself, which hides when it uses a weight"
    for batch in (first, *others) if is_finite else ():
        if reason := _GuardedPass(workload, model).obstacle(batch):
            return reason
    return None


class _GuardedPass:
    def __init__(self, workload: Workload, model: nn.Module) -> None:
        self._workload, self._model = workload, model
        self._streams = {workload.device.stream()}

    def is_finite(self, batch: MicroBatch) -> bool:
        workload, parameters = self._workload, trainable(self._model)
        tensors, targets = workload.load(batch), workload.objective.targets
        tensors = workload.on_device(targets.with_finite_loss(tensors) if targets else tensors)
        workload.seed(batch.seed)
        loss = workload.loss(self._model, tensors)
        guards.use(parameters)
        loss.backward()
        results = [loss, *(parameter.grad for parameter in parameters if parameter.grad is not None)]
        self._model.zero_grad()
        return all(bool(result.isfinite().all()) for result in results)

    def obstacle(self, batch: MicroBatch) -> str | None:
        for parameter in trainable(self._model):
            restore = partial(self._restore, parameter, parameter.detach().to("cpu", copy=True))
            parameter.detach().fill_(torch.nan)
            guards.guard([parameter], restore)
        try:
            if not self.is_finite(batch):
                return _UNSEEN
        except Exception:  # as autograd does, if a weight that it has saved is restored only later
            return _UNSEEN
        return "the model uses its weights in CUDA streams of its own" if len(self._streams) > 1 else None

    def _restore(self, parameter: Tensor, weight: Tensor) -> None:
        self._streams.add(self._workload.device.stream())
        with torch.no_grad():
            parameter.copy_(weight)
