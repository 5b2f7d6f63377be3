"""The order in which the reference adds the ranks' gradients. It needs no torch, so reports can ask too.

A floating-point sum of three terms depends on their order. The reference adds each node's ranks in rank order
and then the nodes' sums in node order, since a backend can do so while each gradient crosses a node's link
only once. Under `reduction=unordered` it adds all ranks in one row, as earlier releases always did.
"""

from collections.abc import Sequence


def summed_together(ranks_per_node: Sequence[int], by_node: bool = True) -> tuple[int, ...]:
    """Return how many ranks are in each group that is added up by itself, before the groups' sums are.

    Layouts that make the same additions get the same answer. Three nodes of one rank, one node of three and
    the layout [2,1] all compute (a + b) + c, and so are one group.
    """
    groups = list(ranks_per_node) if by_node else [sum(ranks_per_node)]
    while groups[1:2] == [1]:
        groups[:2] = [groups[0] + 1]
    return tuple(groups)


def reference_order(ranks_per_node: Sequence[int], reduction: str) -> tuple[int, ...]:
    """Return the groups in which `serial` adds, with that value of the key `reduction`."""
    return summed_together(ranks_per_node, by_node=reduction != "unordered")
