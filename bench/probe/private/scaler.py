"""The inside of a gradient scaler."""

from torch import Tensor
from torch.amp import GradScaler


def scale_of(scaler: GradScaler) -> Tensor | None:
    """Return the scale as it lies on the device, or None if it is off. `get_scale` would wait for a GPU."""
    return scaler._scale if scaler.is_enabled() else None
