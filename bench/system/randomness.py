"""The global random number generators of Python, NumPy and torch."""

import random
from typing import Any, cast

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    """For the user's code, which may draw from any of the global generators."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # as it is in a process that has taken a GPU
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def random_states() -> object:
    """Of the host's global generators, to tell whether anything has drawn from them."""
    numpy = cast(Any, np.random.get_state(legacy=False))["state"]
    return (torch.get_rng_state().tolist(), numpy["key"].tolist(), numpy["pos"], random.getstate())
