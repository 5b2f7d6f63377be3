"""Follows a loop's backward passes by hooks, and has each one that should end with the mean gradient.

A hook on each parameter tells the exchange that its gradient is whole. The pass's first hook also asks
autograd for a call at its end, which sends the rest: the buckets that hold a parameter which this rank did
not use. So the loop need not say anything, and may even go round the wrapper's `forward`.

The first exchange begins only when its pass has ended. It has then shown which gradients are sparse, and
which are added to more than once, as under reentrant checkpointing.
"""

import contextvars
import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bench.errors import RunFailure
from bench.parallel.barrier import Barrier
from bench.parallel.bucketed import BucketedExchange
from bench.parallel.crossing import guards
from bench.parallel.crossing.late_updates import LateUpdates
from bench.parallel.crossing.obstacles import LoopWatch
from bench.parallel.engine import EngineConfig
from bench.parallel.sparse import SparseExchange
from bench.parallel.transport import Transport, connect
from bench.parallel.wrapper.buffers import SharedBuffers
from bench.probe.private.autograd import at_end_of_whole_pass
from bench.probe.private.compiler import never_compile
from bench.probe.private.tensors import without_subclasses
from bench.system.collectives import all_gather_object

_DEEPEST_OUTPUT = 4  # objects may refer to each other in a circle
# Returns the transport for the gradients, and an express one for what is needed at once, such as the buffers.
Connect = Callable[[nn.Module, EngineConfig], tuple[Transport, Transport]]


def connect_by_torch(module: nn.Module, options: EngineConfig) -> tuple[Transport, Transport]:
    """Return the two transports of `bucketed`."""
    transport = connect(options, by_node=True)
    return transport, connect(options) if options.cross_barrier else transport


class Passes:
    """One rank's side of a model's exchanges. All ranks must make it together, and exchange equally often."""

    def __init__(self, module: nn.Module, connect: Connect, options: EngineConfig) -> None:
        self.options = options
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
        self.should_exchange = True  # False under `no_sync`
        # Within a DDP wrapper, which then alone decides: whether it has asked for an exchange yet to come.
        self.is_asked_by_ddp: bool | None = None
        self.exchanges = 0
        self.updates = 0  # by any of a script's optimizers
        self.unexchanged: set[Tensor] = set()  # the parameters whose gradients are still this rank's own
        transport, express = connect(module, options)
        if options.broadcast_weights:
            buffers = module.buffers() if options.broadcast_buffers or options.is_supervised else ()
            express.broadcast_all([*module.parameters(), *buffers], "weights")
        self.exchange = BucketedExchange(transport, express, options)
        self.buffers = SharedBuffers(module, express, options)
        self.late = LateUpdates(module, self.exchange, options) if options.cross_barrier else None
        self.watch = LoopWatch(self.late, self.names) if self.late and not options.is_supervised else None
        self.barrier = self.late.barrier if self.late else Barrier()
        # The caller's group for bookkeeping, which autograd's thread for a GPU would not know.
        self._context = contextvars.copy_context()
        self._sparse: list[Tensor] = []
        embeddings = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._declared_sparse = {p for m in embeddings if m.sparse for p in m.parameters()}
        self._sparse_exchange: SparseExchange | None = None
        self._hooks: dict[Tensor, RemovableHandle] = {}  # after each accumulation
        self._early_hooks: list[RemovableHandle] = []
        self._on_begin, self._on_end = weakly(self._begin), weakly(self._end)
        self._usual_additions: dict[Tensor, int] = {}  # to each gradient in a pass, once it has a home
        # Whether a forward pass since the last backward pass was outside `no_sync`, in training mode or not.
        self._asked: dict[bool, bool] = {}
        # Of the backward pass that is under way. autograd holds its ending for as long as it runs.
        self._ending: Callable[[], object] = lambda: None
        self._is_exchanging = False
        self._additions: Counter[Tensor] = Counter()
        self._hook_trainable()

    @property
    def is_in_pass(self) -> bool:
        return self._ending() is not None

    def before_forward(self, is_training: bool) -> None:
        """Note a call of the model. Only one that trains may wait for the other ranks."""
        if self.is_in_pass:  # a checkpoint computes it again
            return
        if torch.is_grad_enabled():
            self._asked[is_training] = self._asked.get(is_training) or self.should_exchange
            self._hook_trainable()
        if self.late:
            self.late.before_forward()
        if self.watch:
            self.watch.before_forward(is_rehearsal=bool(self.exchanges) and torch.is_grad_enabled())
        if is_training and torch.is_grad_enabled():
            self.buffers.begin_step()
        else:
            self.buffers.before_evaluation()

    def follow(self, output: Any) -> None:
        follow(output, self._on_begin)

    def exchange_now(self) -> None:
        """Join the other ranks' exchange without a pass, with whatever gradients there are."""
        self.buffers.begin_step()  # first, as on the other ranks, which wait for it before their updates
        self._prepare()
        self._exchange()

    def has_averaged(self, parameter: Tensor) -> bool:
        """Return whether the last exchange gave the parameter a gradient."""
        if parameter in self.exchange.bucket_of:
            return self.exchange.is_used(parameter)
        return parameter in self._usual_additions  # it is sparse

    def finish(self) -> None:
        """Wait until nothing is under way, and leave the parameters plain and up to date."""
        if self.late:
            self.late.release()
            if self.late.norms:
                self.late.norms.forget()
        if self.watch:
            self.watch.end_rehearsal()
        self.exchange.wait_for_users()
        self.buffers.withdraw()

    def close(self) -> None:
        self.finish()
        self.exchange.transport.close()

    def unhook(self) -> None:
        self.finish()
        for handle in (*self._hooks.values(), *self._early_hooks):
            handle.remove()

    def _hook_trainable(self) -> None:
        """Hook the parameters that train. The loop may unfreeze one at any time."""
        if len(self._hooks) < len(self.names):
            with without_subclasses():
                for parameter in self.names:
                    if parameter not in self._hooks and parameter.requires_grad:
                        hook = weakly(self._see_gradient)
                        self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)
                        if self.late:  # autograd would add to a gradient that has yet to arrive
                            self._early_hooks.append(parameter.register_hook(self._on_begin))

    def _begin(self, _: object) -> None:
        if self.is_in_pass:
            return
        if any(bucket.is_sent for bucket in self.exchange.buckets) and self._is_exchanging:
            raise RunFailure(
                "The last backward pass ended in an error after it had sent some of its gradients, so the "
                "ranks' exchanges no longer pair up. Let such an error end the job, and resume from a "
                "checkpoint."
            )
        ending = partial(self._on_end, None)
        self._ending = weakref.ref(ending)
        at_end_of_whole_pass(ending)
        # As under DDP, the forward passes decide. An evaluation that forgot `no_grad` is not among them.
        asked, self._asked = self._asked, {}
        self._is_exchanging = asked.get(True, asked.get(False, self.should_exchange))
        if self.is_asked_by_ddp is not None:
            self._is_exchanging = self.is_asked_by_ddp
        self._prepare()
        if self.late:
            self.late.planner.mark("start")

    def _prepare(self) -> None:
        self._additions = Counter()
        if self.watch:
            self.watch.before_backward()
        if self.late:  # the pass needs the gradients back
            self.late.catch_up()
        self.exchange.begin()
        if self.options.is_supervised:
            return
        self._hook_trainable()
        for bucket in self.exchange.buckets:
            bucket.note_held()
        for ours in self._hooks.values():  # It goes last, since the loop's own may still change a gradient.
            hooks = cast(dict[int, object], ours.hooks_dict_ref())
            if len(hooks) > 1:
                hooks[ours.id] = hooks.pop(ours.id)

    def _see_gradient(self, parameter: Tensor) -> None:
        gradient = guards.gradient_of(parameter)
        if gradient is None:
            return
        # In a pass that has gone round the wrapper this may be our first hook, with the loop's still to come.
        may_change = not self.is_in_pass and len(cast(Any, self._hooks[parameter].hooks_dict_ref())) > 1
        self._begin(None)
        if self.watch:
            self.watch.see_gradient(parameter)
        self._additions[parameter] += 1
        bucket = self.exchange.bucket_of.get(parameter)
        if not self._is_exchanging or bucket is None:
            return
        if gradient.is_sparse:
            raise RunFailure(
                f"{self.names[parameter]} has a sparse gradient, but had none in the first step, and so has "
                "its place among the dense ones. Make it an nn.Embedding with sparse=True."
            )
        if bucket.is_sent:
            raise RunFailure(
                f"The backward pass added to the gradient of {self.names[parameter]} more often than in the "
                "first step, and after that had been sent. Use checkpoint(..., use_reentrant=False)."
            )
        if self._additions[parameter] == self._usual_additions[parameter] and not may_change:
            self.buffers.begin_step()
            if self.late and bucket.missing == 1:
                self.late.planner.mark(bucket)
            self.exchange.count(parameter)

    def _end(self, _: object) -> None:
        self._ending = lambda: None
        if self._additions and self._is_exchanging:  # `autograd.grad` adds nothing, nor does a frozen model
            self._exchange()
        else:
            self.unexchanged.update(self._additions)
        self._is_exchanging = False

    def _exchange(self) -> None:
        if self.is_asked_by_ddp:
            self.is_asked_by_ddp = False
        if self.watch:
            self.watch.end_rehearsal()
            self.barrier.begin_step(needs_update=False)
        self.buffers.begin_step()
        self._context.copy().run(self._give_homes)
        if self.late:
            self.late.planner.mark("end")
        self.exchange.send_the_rest(self.updates)
        self.buffers.end_step()
        for parameter in self._sparse:
            parameter.grad = self._mean_of_sparse(parameter)
        if self.late:
            self.late.after_sending(self.watch.obstacle() if self.watch else None)
            self.late.planner.mark("exchanged")
        else:
            self.exchange.receive_all()
        self.exchanges += 1
        self.unexchanged = set()
        if self.watch:
            self._context.copy().run(self.barrier.end_step)

    def _give_homes(self) -> None:
        """Have the ranks agree on which of the new parameters are sparse, and put the others into buckets."""
        new = [p for p in self.names if p in self._hooks and p not in self._usual_additions]
        if not new:
            return
        own = [[self._additions[p], p.grad is not None, p.grad is not None and p.grad.is_sparse] for p in new]
        by_rank = all_gather_object(dict(zip(map(self.names.get, new), own, strict=True)))
        dense: list[Tensor] = []
        for parameter in new:
            name = self.names[parameter]
            if any(name not in found or len(found) != len(new) for found in by_rank):
                raise RunFailure(f"The ranks train different parameters. Unfreeze {name} on all, or on none.")
            self._usual_additions[parameter] = max(1, *(found[name][0] for found in by_rank))
            are_sparse = [is_sparse for _, is_present, is_sparse in (f[name] for f in by_rank) if is_present]
            is_sparse = all(are_sparse) if are_sparse else parameter in self._declared_sparse
            (self._sparse if is_sparse else dense).append(parameter)
        if self._sparse and not self._sparse_exchange:
            self._sparse_exchange = SparseExchange(self.options)
        self.exchange.add(dense)
        if not self.options.is_supervised:
            for bucket in {self.exchange.bucket_of[parameter] for parameter in dense}:
                bucket.note_held()

    def _mean_of_sparse(self, parameter: Tensor) -> Tensor | None:
        assert self._sparse_exchange
        if parameter.grad is not None and not parameter.grad.is_sparse:
            raise RunFailure(
                f"{self.names[parameter]} has a dense gradient, but had a sparse one in the first step. "
                "Build it with sparse=False."
            )
        return self._sparse_exchange.mean(parameter)


def follow(output: Any, on_begin: Callable[[Any], None]) -> None:
    """Have a backward pass noticed as it reaches a model's output, and so before any pass that it nests."""
    for tensor in tensors_within(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(on_begin)


def tensors_within(output: Any, depth: int = _DEEPEST_OUTPUT) -> Iterator[Tensor]:
    """Yield the tensors of a model's output, which may be a container, a dataclass or another object."""
    if isinstance(output, Tensor):
        yield output
    elif depth and not isinstance(output, nn.Module):
        if isinstance(output, Mapping | list | tuple):
            parts = output.values() if isinstance(output, Mapping) else output
        elif dataclasses.is_dataclass(output):
            parts = [getattr(output, field.name, None) for field in dataclasses.fields(output)]
        else:
            parts = getattr(output, "__dict__", {}).values()
        for part in parts:
            yield from tensors_within(part, depth - 1)


def weakly(method: Callable[[Any], None]) -> Callable[[Any], None]:
    """Return a hook that calls the method for as long as its object lives, and that is never compiled."""
    reference = weakref.WeakMethod(method)

    def hook(tensor: Tensor | None) -> None:
        alive = reference()
        if alive:
            alive(tensor)

    never_compile(hook)
    return hook
