"""How far a delivered gradient may lie from the true mean, given only what the config declares."""

from dataclasses import dataclass

import torch

from bench.parallel.engine import OuterUpdate, Sharding

# The grid of reduction=exact, stated again here so that the check shares nothing with what it checks.
GRID = 2.0**-36

COMPRESSIONS = {"none": None, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Bound:
    """An element may err by `relative * sum(|terms|) / divisor + absolute`."""

    relative: float
    absolute: float
    # From this sum of magnitudes on, the format may overflow and nothing can be said.
    largest: float


def unit_roundoff(dtype: torch.dtype) -> float:
    """Return the largest relative error of one rounding to this type."""
    return torch.finfo(dtype).eps / 2


def compressed_bound(dtype: torch.dtype, ranks: int) -> Bound:
    """Return the bound of an exchange in a shorter type."""
    # An element meets one cast, one division and n - 1 additions, and perhaps one last division.
    roundings = ranks + 2
    info = torch.finfo(dtype)
    relative = roundings * unit_roundoff(dtype)
    return Bound(relative, roundings * info.tiny * unit_roundoff(dtype), info.max / (1 + relative))


@dataclass(frozen=True)
class Reduction:
    """The exchange as it is declared, which is all that the verifier learns of a backend."""

    dtype: torch.dtype
    ranks: int
    divisor: int
    exact: bool = False
    # The reference adds up groups of so many ranks, and then the groups' sums. By default all are one group.
    order: tuple[int, ...] = ()
    keeps_order: bool = False  # the backend adds in that order too
    compressed_to: torch.dtype | None = None
    error_feedback: bool = False
    projects: bool = False  # delivers an orthogonal projection of the mean
    largest_share: float | None = None  # a rank sends this share of each tensor, its largest elements
    outer: OuterUpdate | None = None  # each rank keeps its own gradient, and they meet by this update
    is_undefined: bool = False  # it is lossy in a way that only its author knows, and can only be measured
    traffic: float = 0  # whole gradients that all ranks must send in a step
    negotiates: bool = False  # the ranks keep telling each other which gradients are ready
    over_tcp: bool = True  # and so the kernel counts them
    may_overflow: bool = False  # a gradient scaler then skips the update
    sharding: Sharding = Sharding()
    exchanges: int = 1  # whose means add up to the step's

    @property
    def is_lossy(self) -> bool:
        return bool(self.compressed_to) or self.error_feedback or self.may_drift

    @property
    def may_drift(self) -> bool:
        """Whether the ranks may get different gradients, and so have different weights for a while."""
        return self.outer is not None or self.is_undefined

    @property
    def groups(self) -> tuple[int, ...]:
        return self.order or (self.ranks,)

    @property
    def bound(self) -> Bound:
        if self.compressed_to:
            return compressed_bound(self.compressed_to, self.ranks)
        info = torch.finfo(self.dtype)
        if self.exact:  # for checksums and diagnosis; the exchange itself is held to every bit
            return Bound(4 * unit_roundoff(self.dtype), GRID, info.max)
        # n - 1 additions in any order and a multiplication by a rounded 1/n, and room to average the
        # result once more. In float64 the verifier's own mean rounds as much as the backend's.
        # A sum of several exchanges rounds once more for each, and so does the verifier's of their terms.
        roundings = 2 * (self.ranks + self.exchanges) * (2 if self.dtype == torch.float64 else 1)
        return Bound(roundings * unit_roundoff(self.dtype), roundings * info.tiny, info.max / 2)
