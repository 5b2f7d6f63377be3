"""Listens to one checked step of one optimizer on one rank, and makes its evidence.

The forward passes show the inputs, the buffers and the random state. A hook on each parameter shows the
rank's own gradient before any exchange. All hooks exist only during that step, and change nothing.
"""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bench.probe.hooks import BackwardPass, Guard, Listener, Unwatchable, is_in_backward, listening
from bench.probe.models import has_ddp, unwrapped_model
from bench.probe.shards import GradientHooks, is_ordinary
from bench.system.tensors import by_name, fingerprint, tensors_in
from bench.verify.evidence import LEAST_ELEMENTS, Loss, WatchEvidence
from bench.verify.losses import describe_loss
from bench.verify.watch.gradients import StepGradients
from bench.verify.watch.trainee import GATHERED, Trainee, layout, require_whole_world


class ScriptProbe(Listener):
    """The probe of one step. Each of its hooks runs through `guarded`, until `hooks` is closed."""

    def __init__(self, trainee: Trainee, guarded: Guard) -> None:
        self.trainee = trainee
        self.named = {name: shard for name, shard in trainee.optimized().items() if shard.held.requires_grad}
        self.gradients = StepGradients(self.named)
        self.is_late = False  # it began inside the optimizer's step
        self._held = {shard.held for shard in self.named.values()}
        self._models = [unwrapped_model(model.outermost) for model in trainee.models]
        self._prefixes = {module: prefix for prefix, module in trainee.modules()}
        self._seen = WatchEvidence(0)
        self._losses: list[Loss] = []  # of the passes that reached this optimizer's parameters
        self._next_loss: Loss | None = None  # of the running pass, until it has
        self._first_called: nn.Module | None = None
        self._is_under_ddp = False
        self._state_before: int | None = None  # the random state as the first call began
        # The modules whose buffers are still to be hashed. A norm's are hashed again at its own call, since
        # the model itself may have broadcast them by then.
        self._unseen = {*self._models, *(layer for layer in self._prefixes if hasattr(layer, "running_mean"))}
        with ExitStack() as stack:
            on_tensors = GradientHooks(guarded(self._see_gradient))
            stack.callback(on_tensors.remove)
            on_tensors.add(self.named, trainee.modules())
            for listener in (on_tensors, self):
                stack.enter_context(listening(listener, guarded))
            self.hooks = stack.pop_all()

    def evidence(self, before: WatchEvidence) -> WatchEvidence:
        """Return what was seen, once the gradients have reached the optimizer. `before` has the weights."""
        optimizer = self.trainee.optimizer
        now = self.trainee.parameters()
        named = {name: now[name] for name in self.named}
        if any(shard.is_sharded and shard.held is not self.named[name].held for name, shard in named.items()):
            raise Unwatchable(GATHERED)
        loss = self._losses[-1] if self._losses else Loss()
        # A fused optimizer unscales by itself. After an overflow it is called too, but does nothing.
        if getattr(optimizer, "grad_scale", None) is not None and not getattr(optimizer, "found_inf", False):
            loss = loss._replace(by_scaler=1)
        # DDP and FSDP keep buffers as they were told to, and only a norm's are known to be meant as one.
        is_wrapped = self._is_under_ddp or before.spans or any(map(has_ddp, self._prefixes))
        shared = () if is_wrapped else ("running_mean", "running_var")
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        delivered = ((n, s.gradient.detach().to_dense()) for n, s in named.items() if s.gradient is not None)
        self.gradients.deliver(named, self.trainee.mixed_precision())
        return replace(
            self._seen,
            step=before.step,
            weights=before.weights,
            spans=before.spans,
            has_nan_weights=before.has_nan_weights,
            layout=layout(named, before.layout, len(rates)),
            may_differ=before.may_differ + [n for n in self._seen.buffers or () if not n.endswith(shared)],
            gradients={name: fingerprint(gradient) for name, gradient in delivered if gradient.any()},
            rates=rates,
            passes=len(self._losses),
            missed_passes=self.is_late and not self._losses,
            loss=loss,
            local_gradients=by_name(self.gradients.sums),
            left_over=self.gradients.left_over,
            is_finite=all(bool(terms.isfinite().all()) for terms in self.gradients.magnitudes.values()),
        )

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_in_backward():
            return
        # Frameworks hand out the module inside DDP, so the wrapper may show only here.
        if isinstance(module, DistributedDataParallel) and self._held.intersection(module.parameters()):
            self._is_under_ddp = True
            require_whole_world(module)
        if not (module.training or torch.is_grad_enabled()):
            return
        is_model = any(module is model for model in self._models)
        if is_model and not self._seen.saw_forward:
            self._seen.saw_forward = True
            self._state_before = self._random_state()
        if (is_model or hasattr(module, "running_mean")) and module in self._unseen:
            self._unseen.remove(module)
            self._see_buffers(module)

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        is_model = any(module is model for model in self._models)
        if is_model and torch.is_grad_enabled() and not is_in_backward():
            self._see_inputs(module, (args, kwargs))

    def before_backward(self, backward: BackwardPass) -> None:
        self._next_loss = describe_loss(backward)
        self.gradients.before_pass(is_first=not self._losses)
        if not self.gradients.sums:
            self._losses = []

    def after_backward(self, backward: BackwardPass) -> None:
        self.gradients.after_pass()

    def _see_buffers(self, module: nn.Module) -> None:
        hashes = {
            self._prefixes[member] + name: fingerprint(buffer)
            for member in module.modules()
            for name, buffer in member.named_buffers(recurse=False)
            if member in self._prefixes and is_ordinary(buffer)
        }
        self._seen.buffers = (self._seen.buffers or {}) | hashes

    def _see_inputs(self, model: nn.Module, given: Any) -> None:
        if self._state_before is not None and self._state_before != self._random_state():
            self._seen.random_states = [(dist.get_rank(), self._state_before)]
            self._seen.uses_randomness = True
        self._state_before = None
        tensors = [t for t in tensors_in(given) if is_ordinary(t) and t.layout == torch.strided and t.dim()]
        if self._first_called is None:
            self._first_called = model
        if tensors and model is self._first_called:  # the others get the same samples again
            self._seen.input_samples += tensors[0].size(0)
            self._seen.input_elements += tensors[0].numel()
        if sum(tensor.numel() for tensor in tensors) >= LEAST_ELEMENTS:
            with suppress(RuntimeError):  # under vmap they have no memory of their own
                self._seen.inputs.append(tuple(map(fingerprint, tensors)))

    def _see_gradient(self, name: str, gradient: Tensor) -> None:
        if self._next_loss:
            self._losses.append(self._next_loss)
            self._next_loss = None
        self.gradients.add(name, gradient)

    def _random_state(self) -> int:
        device = next(self._models[0].parameters()).device
        state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        return fingerprint(state)
