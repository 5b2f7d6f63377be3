"""The scaling of the loss that keeps float16 gradients from underflowing.

It has the rules and defaults of torch's GradScaler, which itself needs whole gradients in an optimizer.
"""

from collections.abc import Iterator
from typing import Any

import torch

from bench.errors import plural
from bench.parallel.engine import Engine
from bench.probe.private.tensors import unscale
from bench.system.collectives import all_reduce
from bench.system.tensors import tensors_among

_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class LossScale:
    """Halves after a step that overflows, and doubles after many that do not. If not enabled, it stays 1."""

    def __init__(self, is_enabled: bool, is_sharded: bool) -> None:
        self.is_enabled = is_enabled
        self._is_sharded = is_sharded
        self.scale = _FIRST_SCALE if is_enabled else 1.0
        self.has_skipped = False  # in the last step
        self.updates = 0  # by this process
        self._skips = self._since_change = 0

    def unscale(self, engine: Engine) -> bool:
        """Divide the gradients by the scale, and return whether all ranks' are finite and may be applied."""
        if self.is_enabled:
            self.has_skipped = self._overflows(engine)
            self._skips += self.has_skipped
            self._since_change += 1
            if self.has_skipped or self._since_change == _GROWTH_INTERVAL:
                self.scale *= 0.5 if self.has_skipped else 2
                self._since_change = 0
        self.updates += not self.has_skipped
        return not self.has_skipped

    def _overflows(self, engine: Engine) -> bool:
        gradients = [g for g in tensors_among(engine.local_gradients().values()) if g.numel()]
        found = torch.zeros(1)
        if gradients:
            found = found.to(gradients[0].device)
            inverse = gradients[0].new_full([1], 1 / self.scale)
            unscale(gradients, found, inverse)
        return bool(all_reduce(found.cpu()) if self._is_sharded else found)

    def notes(self) -> Iterator[str]:
        if self._skips:
            skipped = plural(self._skips, "update")
            yield f"The gradient scaler skipped {skipped} that overflowed, and ended at {self.scale:,g}."

    def state_dict(self) -> Any:
        return [self.scale, self._skips, self._since_change]

    def load_state_dict(self, state: Any) -> None:
        self.scale, self._skips, self._since_change = state
