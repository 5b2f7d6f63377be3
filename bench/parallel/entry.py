"""The two calls by which a script takes a backend home. docs/parallelize.md explains their settings."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.errors import BadInput
from bench.parallel.ddp import buffer_argument
from bench.parallel.swap import methods, optimizers
from bench.parallel.swap.exchange import OwnExchange, Wording, refuse_unfit
from bench.parallel.swap.interception import Choice, choose, with_choice
from bench.parallel.swap.wrapped import WrappedExchange
from bench.parallel.wrapper import entry
from bench.system.collectives import using_group

Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer])

_PARALLELIZE, _REPLACE_DDP = (Wording(f"bench.{name}", "keep DDP") for name in ("parallelize", "replace_ddp"))


def parallelize(
    model: nn.Module, optimizer: Optimizers, backend: str = "bucketed", **settings: Any
) -> tuple[DistributedDataParallel, Optimizers]:
    """Return the model in a wrapper that takes DDP's place, and the very optimizer, or list of them.

    All ranks must call it, with the model on its device. They then start from rank 0's weights. Under
    "bucketed" and "byteps", each backward pass outside `no_sync()` gives them the mean gradient. Their
    `settings` are `bucket_mb`, `cross_barrier`, `compression` and `reduction`, and for BytePS `colocate` and
    `archive`. "topk" takes `ratio`, and "local_sgd" takes `period`, `outer_lr` and `outer_momentum`; both are
    lossy. All take `broadcast_buffers`.
    """
    given: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    settings = entry.validated(backend, settings, _PARALLELIZE.backend)
    entry.refuse_unfit(model, given)
    methods.refuse_second_method(model)
    if backend not in methods.ENGINES:
        return entry.join_and_wrap(model, given, backend, settings, _PARALLELIZE.backend), optimizer

    def make_exchange(ddp: DistributedDataParallel) -> OwnExchange:
        exchange = methods.MethodExchange(ddp, _PARALLELIZE, backend, settings, given)
        exchange.start()
        return exchange

    _join(model, backend, settings, _PARALLELIZE)
    wrap = partial(DistributedDataParallel, model, init_sync=False, **buffer_argument(False))
    return with_choice(Choice(make_exchange), wrap), optimizer


def replace_ddp(backend: str = "bucketed", **settings: Any) -> None:
    """Give each `DistributedDataParallel` that this process makes from now on that backend's exchange.

    Call it at the top of the script. `backend` and `settings` are those of `parallelize`, except for
    `broadcast_buffers`, which stays DDP's.
    """
    if "broadcast_buffers" in settings:
        raise BadInput("bench.replace_ddp leaves the buffers to DDP. Give broadcast_buffers to that.")
    settings = entry.validated(backend, settings, _REPLACE_DDP.backend) | {"broadcast_buffers": False}
    choose(Choice(partial(_make_exchange, backend, settings)))


class _WarningExchange(WrappedExchange):
    """No run will read its notes, so it tells the user at once."""

    def note(self, text: str) -> None:
        warnings.warn(text, stacklevel=1)


def _make_exchange(backend: str, settings: dict[str, Any], ddp: DistributedDataParallel) -> OwnExchange:
    refuse_unfit(ddp, _REPLACE_DDP)
    methods.refuse_second_method(ddp.module)
    if backend in methods.ENGINES:
        _join(ddp.module, backend, settings, _REPLACE_DDP)
        return methods.MethodExchange(ddp, _REPLACE_DDP, backend, settings)
    known = optimizers.holding(set(ddp.parameters()))
    wrapper = entry.join_and_wrap(ddp.module, known, backend, settings, _REPLACE_DDP.backend, within_ddp=True)
    return _WarningExchange(_REPLACE_DDP, wrapper)


def _join(model: nn.Module, backend: str, settings: dict[str, Any], wording: Wording) -> None:
    with using_group(entry.take_over(model).group):
        entry.refuse_unlike_ranks(model, {"backend": backend, **settings}, wording.backend)
