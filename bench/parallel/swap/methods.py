"""`topk` and `local_sgd` in the reducer's place, for `bench.parallelize` and `bench.replace_ddp`.

A method's state is to the exchange what momentum is to the update. So it travels in the optimizer's state
dict, and a script that saves and loads that need not know of it. It lies among the settings of the first
parameter group, since torch keeps those as they come, even when it loads them before the method exists.
"""

import copy
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bench.errors import BadInput, RunFailure, plural
from bench.parallel.engine import Engine, OuterUpdate
from bench.parallel.gradients import declared_sparse
from bench.parallel.job import join
from bench.parallel.methods.engines import LocalSgdEngine, TopKEngine
from bench.parallel.swap import optimizers
from bench.parallel.swap.driven import DrivenExchange
from bench.parallel.swap.exchange import Wording
from bench.system.patching import around
from bench.system.tensors import assign, is_dense

ENGINES = {"topk": TopKEngine, "local_sgd": LocalSgdEngine}
_KEY = "lockstep"  # in the parameter group
# From these `check` and `watch` learn what a script runs under.
exchanges: weakref.WeakSet["MethodExchange"] = weakref.WeakSet()


class MethodExchange(DrivenExchange):
    """One model under a method. It starts when told to, and at the latest in the first pass."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        wording: Wording,
        backend: str,
        settings: Mapping[str, Any],
        given: list[Optimizer] | None = None,
    ) -> None:
        """Without the `given` optimizers it finds those that have been made since `replace_ddp`."""
        for name in declared_sparse(ddp.module):
            raise wording.refusal(f"{name} has a sparse gradient. Build it with sparse=False")
        super().__init__(wording, ddp.module, self._start_method, find_unused=True)
        self.backend, self.parameters = backend, set(ddp.parameters())
        self.trained = list(self._trainable.values())
        self._settings = settings
        self._optimizers = given or []
        self._job = join(next(ddp.parameters()).device)
        self.transport = self._job.options.transport
        exchanges.add(self)
        refuse_scalers(ddp.module, backend)

    def note(self, text: str) -> None:
        warnings.warn(text, stacklevel=1)  # No run will read its notes.

    def _start_method(self) -> Engine:
        settings = self._settings
        found = self._optimizers = self._optimizers or optimizers.holding(self.parameters)
        if not found or (len(found) > 1 and self.backend == "local_sgd"):
            raise self.wording.refusal(
                f"by its first pass the model has {plural(len(found), 'optimizer')}. Give it one"
            )
        options = replace(self._job.options, broadcast_buffers=settings["broadcast_buffers"])
        if self.backend == "topk":
            options = replace(options, ratio=settings["ratio"])
        else:
            outer = OuterUpdate(settings["period"], settings["outer_lr"], settings["outer_momentum"])
            options = replace(options, outer=outer)
        engine = ENGINES[self.backend](self._module, lambda _: found[0], options)
        self._method = engine.method
        register_optimizer_step_pre_hook(self._refuse_strangers)
        found[0].register_state_dict_post_hook(self._save)
        found[0].register_load_state_dict_post_hook(self._load)
        self._load(found[0])
        return engine

    def _save(self, _: Optimizer, saved: dict[str, Any]) -> None:
        state: dict[str, Any] = {
            "backend": self.backend,
            "rank": dist.get_rank(),
            "state": self._method.state_dict(),
        }
        if state["state"].get("updates"):
            # Within a period each rank has its own, and wrapping a model that is loaded overwrites them.
            state["own"] = {name: tensor.detach() for name, tensor in self._own_tensors().items()}
        saved["param_groups"][0][_KEY] = state

    def _load(self, optimizer: Optimizer) -> None:
        saved = optimizer.param_groups[0].pop(_KEY, None)
        if not saved:
            return
        if saved["backend"] != self.backend:
            self.note(f"The state of {saved['backend']} was left out, since {self.backend} now trains.")
            return
        if saved["rank"] != dist.get_rank():
            self.note(
                f"Rank {dist.get_rank()} has loaded what rank {saved['rank']} saved. It will train, but not "
                f"as it would have without the break: under {self.backend}, save and load on every rank."
            )
        self._method.load_state_dict(copy.deepcopy(saved["state"]))
        for name, tensor in self._own_tensors().items() if "own" in saved else ():
            assign(tensor, saved["own"][name].to(tensor.device))

    def _own_tensors(self) -> dict[str, Tensor]:
        return self._trainable | {name: b for name, b in self._module.named_buffers() if is_dense(b)}

    def _refuse_strangers(self, optimizer: Optimizer, *_: object) -> None:
        """Refuse an update with which the ranks would part for good."""
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self.parameters.isdisjoint(held):
            return
        # A framework's wrapper has the groups of the optimizer within.
        if not any(optimizer.param_groups is known.param_groups for known in self._optimizers):
            raise RunFailure(
                f"This is not the optimizer with which {self.backend} began, and which has its state. Keep "
                "that one, or build a new model too and load this one's state dict."
            )
        known = {parameter for exchange in exchanges for parameter in exchange.trained}
        for parameter in held:
            if parameter not in known and parameter.grad is not None:
                raise RunFailure(
                    f"The optimizer trains a tensor of shape {list(parameter.shape)} that was frozen, or not "
                    f"in the model, when {self.backend} began. Have it train from the start."
                )
        if self.backend == "topk" and self.has_own_gradients:
            raise RunFailure(
                "The optimizer steps, but the gradients are still this rank's own. Make the step's last "
                "forward and backward pass outside no_sync()."
            )


def refuse_second_method(model: nn.Module) -> None:
    for exchange in exchanges:
        if not exchange.parameters.isdisjoint(model.parameters()):
            raise BadInput(
                f"This model already trains under {exchange.backend}, which cannot be taken off. Build a new "
                "one, and load this one's state dict."
            )


def refuse_scalers(model: nn.Module, backend: str) -> None:
    """Refuse a gradient scaler that steps this model from now on.

    A residual would keep an earlier scale, and under local SGD one rank alone would skip an update.
    """
    parameters = weakref.WeakValueDictionary({id(parameter): parameter for parameter in model.parameters()})

    @around(torch.amp.GradScaler, "step")
    def _(original: Any, scaler: Any, optimizer: Optimizer, /, *arguments: Any, **named: Any) -> Any:
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if scaler.is_enabled() and any(id(parameter) in parameters for parameter in held):
            raise BadInput(f"{backend} cannot take gradients that overflow. Use bfloat16, without a scaler.")
        return original(scaler, optimizer, *arguments, **named)
