"""Notices an evaluation that sees only a rank's share of its data, and whose results are never combined.

That changes no update, so it is a matter for a note. But the metric that such a script reports, and by which
it may pick its best checkpoint, is not the one that one process would have.
"""

import sys
from functools import partial
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from bench.probe.hooks import Hook, Loader
from bench.probe.loaders import share_of
from bench.probe.positions import COLLECTIVES
from bench.system.patching import around

if TYPE_CHECKING:
    from bench.verify.twin.updates import UpdateListener

EVALUATED = "evaluated"  # rank 0 posts the note under this name
_WITHOUT_DATA = ("barrier", "monitored_barrier", "new_group")


class Evaluations:
    """Counts the script's collectives, from the beginning of an evaluation until it trains again or ends."""

    def __init__(self, listener: "UpdateListener") -> None:
        self.collectives = 0
        self._listener = listener
        self._note: str | None = None  # it stands unless a collective still follows
        self._is_posted = False
        for name in filter(partial(hasattr, dist), COLLECTIVES):
            if name not in _WITHOUT_DATA:
                around(distributed_c10d, name, dist)(self._collective)

    def on_evaluation(self, loader: Loader, line: str, collectives_before: int) -> None:
        """A loader that never trains has been read to its end, with a model's call for each batch."""
        listener = self._listener
        if listener.name != "rank0" or not (listener.step and dist.is_initialized()) or self._is_posted:
            return
        share = share_of(loader, dist.get_world_size())
        if share and collectives_before == self.collectives:
            self._note = (
                f"The evaluation at {line} saw only one rank's share, {share[0]:,} of {share[1]:,} samples, "
                "and nothing was reduced or gathered after it. A metric from it is that share's, and not one "
                "process's, unless the ranks combine their results in files."
            )
            Finalize(None, self._on_exit, exitpriority=101)

    def on_operation(self, function: Any) -> None:
        """Count a functional collective, such as a DTensor makes."""
        module = getattr(function, "__module__", None) or ""
        if module.endswith("c10d_functional"):
            self._count()

    def on_training(self) -> None:
        if self._note and not self._is_posted:
            self._is_posted = True
            self._listener.mailbox.post(EVALUATED, self._note)

    def _on_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self.on_training()

    def _collective(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        self._count()
        return original(*args, **kwargs)

    def _count(self) -> None:
        if self._listener.is_on and not self._listener.is_in_model:  # within one, FSDP gathers its weights
            self.collectives += 1
            self._note = None
