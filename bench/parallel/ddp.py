"""torch's DistributedDataParallel, which is the baseline, and the two additions that torch has for it.

DDP does the broadcasts and the exchange itself. `DdpEngine` only lets a rank without a micro-batch take part
in a step, and sends the tensors that DDP cannot. PowerSGD then compresses the exchange, and ZeRO divides the
optimizer's state among the ranks. For a sum in rank order, a communication hook takes over DDP's buckets.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.parallel.ddp_sparse import SparseOffers, as_embeddings
from bench.parallel.distributed import DistributedEngine
from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory
from bench.parallel.exact import exactly
from bench.parallel.gradients import loss_with_gradients, trainable
from bench.parallel.sparse import SparseExchange
from bench.parallel.transport import Pending, TorchTransport, connect
from bench.probe.private.autograd import at_end_of_pass, hook_tables, is_engine_running
from bench.probe.private.distributed import IGNORED_BY_DDP
from bench.system.collectives import new_group
from bench.system.tensors import is_dense
from bench.system.tensors.updates import retargeted

_BROADCAST_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
}
# DDP lays its buckets out again after the first step, so this is the earliest that PowerSGD allows.
_FIRST_COMPRESSED_STEP = 2
# With PowerSGD's default of 0, a gradient of zeros comes back as NaN.
_EPSILON = 1e-15
_FAINT = 1e-12


class DdpEngine(DistributedEngine):
    """DDP without a communication hook. The backends that build on it register their own on `ddp`."""

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        transport = TorchTransport(options)
        super().__init__(module, options, transport)
        self.optimizer = make_optimizer(module)
        self._sparse = SparseOffers({self._trainable[name]: axes for name, axes in options.sparse.items()})
        self.ddp = self._wrapped = DistributedDataParallel(
            _Joinable(module, self._sparse.parameters),
            process_group=transport.group,
            bucket_cap_mb=options.bucket_mb,
            find_unused_parameters=options.find_unused,
            gradient_as_bucket_view=True,
            init_sync=options.broadcast_weights,
            **buffer_argument(options.broadcast_buffers),
        )
        if options.broadcast_weights:
            transport.broadcast_all(_refused_by_ddp(self._parameters).values(), "weights")

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        with super().accumulating(last=last), nullcontext() if last else self.ddp.no_sync():
            if last:
                self._sparse.offer()
            yield

    def _exchange(self) -> None:
        if not self._in_last_pass:  # in which DDP has made it
            self._sparse.offer()
            with _hooks_suspended(self.ddp.parameters()):
                self.ddp().backward()
        self._drop_unused(self._sparse.close(), self._sparse.parameters)

    def _broadcast_buffers(self) -> None:
        """Send the buffers that DDP cannot. That is all of them, if the model had none when wrapped."""
        buffers = dict(self.ddp.module.named_buffers())
        if buffers:
            unsent = _refused_by_ddp(buffers) if self.ddp.modules_buffers else buffers
            self.ddp.parameters_to_ignore.update(unsent)
            self._transport.broadcast_all(unsent.values(), "buffers")


def buffer_argument(broadcasts: bool) -> dict[str, Any]:
    """Return the argument that says whether DDP broadcasts the buffers, which torch has renamed."""
    known = inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": broadcasts}


def make_engine(module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> DdpEngine:
    """Make the engine of `backend=ddp`, with a hook if DDP by itself cannot do what the options ask."""
    engine = DdpEngine(module, make_optimizer, options)
    register_hook(engine.ddp, options)
    return engine


def register_hook(ddp: DistributedDataParallel, options: EngineConfig) -> None:
    """Give DDP a communication hook, if by itself it cannot do what the options ask."""
    if options.half_precision and options.average:
        ddp.register_comm_hook(ddp.process_group, fp16_compress_hook)
    elif options.ordered or (options.sparse and options.transport != "gloo"):  # only gloo sums sparse ones
        ddp.register_comm_hook(None, _OwnSums(options).start)
    elif not options.average:
        ddp.register_comm_hook(ddp.process_group, _sum_hook)


class _OwnSums:
    """A communication hook that sends DDP's buckets by our transports.

    Those have no futures of torch's. So the hook of the last bucket, which comes when no gradient is left to
    compute, waits for all the sums and completes their futures.
    """

    def __init__(self, options: EngineConfig) -> None:
        self._transport = connect(options)
        self._sparse_exchange = SparseExchange(options) if options.sparse else None
        self._divisor = options.world_size if options.average else 1
        self._under_way: list[tuple[Pending, Tensor, torch.futures.Future[Tensor]]] = []

    def start(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        future: torch.futures.Future[Tensor] = torch.futures.Future()
        gradients = bucket.buffer()
        if self._sparse_exchange and gradients.is_sparse:  # it has a bucket to itself
            future.set_result(cast(Tensor, self._sparse_exchange.mean(bucket.parameters()[0])))
        else:
            pending = self._transport.start_sum(gradients, f"bucket.{bucket.index()}", self._divisor)
            self._under_way.append((pending, gradients, future))
        while bucket.is_last() and self._under_way:
            pending, mean, awaited = self._under_way.pop(0)
            pending.wait()
            awaited.set_result(mean)
        return future


class PowerSgd:
    """Registers torch's hook that sends each gradient matrix as the product of two thin ones.

    What that approximation leaves out is the residual. It is added to the next step's gradient, so that
    nothing is lost for good (error feedback).
    """

    def __init__(self, ddp: DistributedDataParallel, options: EngineConfig) -> None:
        self.residuals: dict[Tensor, Tensor] = {}  # by parameter
        self._residuals_before: dict[Tensor, Tensor] = {}
        self._find_unused = options.find_unused
        self.state = PowerSGDState(
            ddp.process_group,
            options.powersgd_rank,
            _FIRST_COMPRESSED_STEP,
            orthogonalization_epsilon=_EPSILON,
        )
        ddp.register_comm_hook(self.state, self._compress)

    def _compress(self, state: PowerSGDState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        done = powerSGD_hook(state, bucket)
        # The hook starts collectives from callbacks. With two buckets under way, ranks could start
        # them in different orders and hang.
        done.wait()
        if bucket.index() in state.error_dict:
            pieces = state.error_dict[bucket.index()].split([p.numel() for p in bucket.parameters()])
            self.residuals.update(zip(bucket.parameters(), pieces, strict=True))
        if self._find_unused and bucket.is_last() and is_engine_running():
            # In two steps, to come after the call in which DDP sets the gradients, which it has yet to queue.
            at_end_of_pass(lambda: at_end_of_pass(self._spare_unused))
        return done

    def _spare_unused(self) -> None:
        # The hook spends the residual of a parameter that no rank used, and DDP throws the result away.
        for parameter, residual in self.residuals.items():
            if parameter.grad is None:
                residual.copy_(self._residuals_before.get(parameter, residual.new_zeros(())))
        self._residuals_before = dict(self.residuals)
        # Its factor becomes zero, from which the power iteration would never come back.
        for factor in self.state.q_memory_dict.values():
            noise = torch.randn(len(factor), generator=torch.Generator().manual_seed(0)).to(factor)
            factor.copy_(factor.where(factor != 0, _FAINT * noise))


class PowerSgdEngine(DdpEngine):
    """The engine of `backend=ddp_powersgd`."""

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, make_optimizer, options)
        self._hook = PowerSgd(self.ddp, options)

    def residuals(self) -> list[Tensor | None]:
        return [self._hook.residuals.get(parameter) for parameter in self._trainable.values()]

    def exchange_state(self) -> dict[str, Tensor]:
        kinds = {"residual": self._hook.state.error_dict, "factor": self._hook.state.q_memory_dict}
        return {f"{kind}.{bucket}": tensor for kind, kept in kinds.items() for bucket, tensor in kept.items()}


def make_zero_engine(module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> Engine:
    """`backend=zero`: one rank has each tensor's optimizer state, updates it, and broadcasts the result."""

    def make_sharded(module: nn.Module) -> Optimizer:
        optimizer = make_optimizer(module)

        # torch asks for an optimizer's class, but a user's optimizer is only known as an object.
        def local_optimizer(groups: list[dict[str, Any]]) -> Optimizer:
            return retargeted(optimizer, {p: p for group in groups for p in group["params"]})

        groups = [dict(group) for group in optimizer.param_groups]
        sharded = ZeroRedundancyOptimizer(groups, cast(Any, local_optimizer), new_group(options.transport))
        optimizer.state.clear()
        return sharded

    engine = exactly(make_engine)(module, make_sharded, options)
    engine.update_only(cast(Any, engine.optimizer).optim)
    return engine


class _Joinable(nn.Module):
    """DDP exchanges only in a backward pass. Called with nothing, this module gives one that adds nothing."""

    def __init__(self, model: nn.Module, sparse: Iterable[Tensor]) -> None:
        super().__init__()
        self.sparse = as_embeddings(sparse)
        self.model = model
        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        setattr(self, IGNORED_BY_DDP, list(_refused_by_ddp(tensors)))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if inputs or named:
            return self.model(*inputs, **named)
        parameters = trainable(self.model)
        return loss_with_gradients(parameters, [None] * len(parameters))


@contextmanager
def _hooks_suspended(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keep the model's gradient hooks out of that empty pass, in which they would be handed None."""
    suspended = [(hooks, dict(hooks)) for p in parameters for hooks in hook_tables(p) if hooks]
    for hooks, _ in suspended:
        hooks.clear()
    yield
    for hooks, items in suspended:
        hooks.update(items)


def _refused_by_ddp(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.dtype not in _BROADCAST_TYPES or not is_dense(tensor) or 0 in tensor.stride()
    }


def _sum_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    work: Any = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]
