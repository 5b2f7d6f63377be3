"""Which hosts are measured against each other, and when."""

from collections.abc import Iterator


def rounds(hosts: int) -> Iterator[list[tuple[int, int]]]:
    """A round-robin tournament: every two hosts meet once, and none is in two pairs of one round."""
    circle = hosts - 1 + hosts % 2  # they turn around one more, which is absent if their number is odd
    for turn in range(circle if hosts > 1 else 0):
        across = (((turn + step) % circle, (turn - step) % circle) for step in range(1, circle // 2 + 1))
        yield [pair for pair in ((turn, circle), *across) if max(pair) < hosts]
