"""Reads the random number generators of a script's process, to see which of them it draws from."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from bench.system.patching import around
from bench.system.tensors import fingerprint

TORCH = "a torch operation, such as one in TorchScript"
TORCH_ON_GPU = "a torch operation on the GPU, such as a fused kernel"
# They cannot be referred to weakly, so only the latest are kept.
_NUMPY_GENERATORS: deque[np.random.Generator] = deque(maxlen=16)


def track_numpy_generators() -> None:
    """Include what `default_rng` makes from now on in `state_hashes`."""

    @around(np.random, "default_rng")
    def _(original: Callable[..., np.random.Generator], *args: Any, **kwargs: Any) -> np.random.Generator:
        generator = original(*args, **kwargs)
        _NUMPY_GENERATORS.append(generator)
        return generator


def state_of(source: torch.Generator | torch.device) -> int:
    """Return a hash of a generator, or of a device's default one."""
    if isinstance(source, torch.Generator):
        return fingerprint(source.get_state())
    return fingerprint(torch.cuda.get_rng_state(source) if source.type == "cuda" else torch.get_rng_state())


def state_hashes() -> dict[str, int]:
    """Return a hash of each generator's state, by the name that a message gives the generator."""
    _, key, position, *_ = np.random.get_state()
    made = repr([generator.bit_generator.state for generator in list(_NUMPY_GENERATORS)])
    on_gpu = {TORCH_ON_GPU: state_of(torch.device("cuda"))} if torch.cuda.is_initialized() else {}
    return on_gpu | {
        TORCH: state_of(torch.device("cpu")),
        "numpy.random": xxhash.xxh3_64_intdigest(np.append(key, position).data),
        "a numpy Generator": xxhash.xxh3_64_intdigest(made.encode()),
        "Python's random": hash(random.getstate()[1]),
    }


def moved_since(hashes: dict[str, int]) -> dict[str, int]:
    """Return those of the `state_hashes` that are no longer as given. To start CUDA is no draw."""
    return {name: state for name, state in state_hashes().items() if state != hashes.get(name, state)}


def global_states() -> tuple[Any, ...]:
    """Return the states of the global generators on the CPU, for `restore`."""
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def restore(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


class UnseenDraws:
    """Finds the generators that move outside the blocks in which a listener sees what is drawn."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forget what was drawn until now."""
        self._names: set[str] = set()
        self._expected = state_hashes()

    @contextmanager
    def seen(self) -> Iterator[None]:
        """Leave out what is drawn in a block."""
        self._names.update(moved_since(self._expected))
        try:
            yield
        finally:
            self._expected = state_hashes()

    def take(self) -> set[str]:
        """Return the names of those that have moved since the last time."""
        names = self._names.union(moved_since(self._expected))
        self.restart()
        return names
