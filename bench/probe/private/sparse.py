"""What a sparse tensor stores. torch's public methods give that only once it is coalesced."""

from torch import Tensor


def stored_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse tensor's own indices and values, in which a row may come several times."""
    return tensor._indices(), tensor._values()
