"""The random number generators of a script's process."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from bench.system.patching import around
from bench.system.tensors.fingerprints import fingerprint

TORCH = "a torch operation, such as one in TorchScript"
# They cannot be referred to weakly, so only the latest are kept.
_NUMPY_GENERATORS: deque[np.random.Generator] = deque(maxlen=16)


def track_numpy_generators() -> None:
    @around(np.random, "default_rng")
    def _(original: Callable[..., np.random.Generator], *arguments: Any, **named: Any) -> np.random.Generator:
        _NUMPY_GENERATORS.append(generator := original(*arguments, **named))
        return generator


def torch_state() -> int:
    on_gpu = fingerprint(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else 0
    return fingerprint(torch.get_rng_state()) ^ on_gpu


def state_hashes() -> dict[str, int]:
    """By the name that a message gives the generator."""
    _, key, position, *_ = np.random.get_state()
    made = repr([generator.bit_generator.state for generator in _NUMPY_GENERATORS])
    return {
        TORCH: torch_state(),
        "numpy.random": xxhash.xxh3_64_intdigest(np.append(key, position).data),
        "a numpy Generator": xxhash.xxh3_64_intdigest(made.encode()),
        "Python's random": hash(random.getstate()[1]),
    }


def global_states() -> tuple[Any, ...]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def restore(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


class UnseenDraws:
    """Which generators have moved, other than by draws that the twin gets."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._expected: dict[str, int] | None = None

    def restart(self) -> None:
        """What was drawn until now served the script's set-up."""
        self._names, self._expected = set(), state_hashes()

    @contextmanager
    def handed_over(self) -> Iterator[None]:
        self._look()
        try:
            yield
        finally:
            self._expected = self._expected and state_hashes()

    def take(self) -> set[str]:
        self._look()
        names, self._names = self._names, set()
        return names

    def _look(self) -> None:
        if expected := self._expected:
            self._expected = state_hashes()
            self._names |= {name for name, state in self._expected.items() if state != expected[name]}
