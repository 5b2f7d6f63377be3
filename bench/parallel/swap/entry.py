"""`bench.replace_ddp`, which gives `bench.parallelize` to a script whose framework makes the wrapper."""

import warnings
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from bench.errors import BadInput
from bench.parallel.swap import optimizers
from bench.parallel.swap.exchange import Wording, refuse_unfit
from bench.parallel.swap.interception import Choice, choose
from bench.parallel.swap.wrapped import WrappedExchange
from bench.parallel.wrapper import entry

_WORDING = Wording("bench.replace_ddp", "keep DDP")


def replace_ddp(backend: str = "bucketed", **settings: Any) -> None:
    """Give each `DistributedDataParallel` that this process makes from now on that backend's exchange.

    Call it at the top of the script. `backend` and `settings` are those of `parallelize`, except for
    `broadcast_buffers`, which stays DDP's. docs/parallelize.md explains them.
    """
    if "broadcast_buffers" in settings:
        raise BadInput("bench.replace_ddp leaves the buffers to DDP. Give broadcast_buffers to that.")
    settings = entry.validated(backend, settings, _WORDING.backend) | {"broadcast_buffers": False}
    choose(Choice(partial(_make_exchange, backend, settings)))


class _WarningExchange(WrappedExchange):
    """No run will read its notes, so it tells the user at once."""

    def note(self, text: str) -> None:
        warnings.warn(text, stacklevel=1)


def _make_exchange(backend: str, settings: dict[str, Any], ddp: DistributedDataParallel) -> WrappedExchange:
    refuse_unfit(ddp, _WORDING)
    known = optimizers.holding(set(ddp.parameters()))
    wrapper = entry.join_and_wrap(ddp.module, known, backend, settings, _WORDING.backend, within_ddp=True)
    return _WarningExchange(_WORDING, wrapper)
