"""What timeline.json says of a tensor whose gradient is sparse: how many of its rows a batch touches."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SparseRows:
    """The size of one rank's coalesced gradient of a tensor, by the number of samples behind it."""

    total: int  # the rows of the whole tensor
    value_bytes: int  # of one row
    index_bytes: int  # that travel with each row
    # Growing numbers of samples, each with the mean number of distinct rows that so many touch.
    touched: tuple[tuple[int, float], ...]

    def __post_init__(self) -> None:
        samples = [0, *(count for count, _ in self.touched)]
        grows = len(samples) > 1 and samples == sorted(set(samples))
        fits = all(0 <= rows <= self.total for _, rows in self.touched)
        if not (grows and fits) or min(self.value_bytes, self.index_bytes) < 0:
            raise ValueError("its sparse rows are not those of a gradient")

    def rows(self, samples: int) -> float:
        """Return how many distinct rows that many samples touch.

        Samples share popular rows, so the count grows more slowly than the samples do. It is taken to follow
        the power law through the two nearest counts. From a single count it grows in proportion.
        """
        place = sum(count <= samples for count, _ in self.touched[1:-1])
        nearest = self.touched[place : place + 2]
        (few, few_rows), (many, many_rows) = nearest[0], nearest[-1]
        power = 1.0
        if few < many and few_rows and many_rows:
            power = min(1, max(0, math.log(many_rows / few_rows, many / few)))
        return min(self.total, many_rows * math.pow(samples / many, power))

    def nbytes(self, samples: int) -> float:
        return self.rows(samples) * (self.value_bytes + self.index_bytes)
