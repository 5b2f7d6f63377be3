"""BytePS, tuned: buckets that overlap the backward pass, summed within the node and then by push-pull."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.optim import Optimizer

from bench.backends.bucketed import BucketedReplica
from bench.backends.byteps.session import session
from bench.backends.byteps.transport import ChunkedTransport, NodeTransport, StagedTransport
from bench.backends.engine import EngineConfig
from bench.backends.manual import Transport
from bench.backends.replica import Replica
from bench.system.process_groups import new_group


def traffic(ranks_per_node: Sequence[int]) -> float:
    """A push from each node; within it, gloo's reduce (a scatter, then a gather) and a broadcast."""
    return sum(1 + 2 * (ranks - 1) + (ranks - 1) / ranks for ranks in ranks_per_node)


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    rank = options.ranks[0]
    nodes = list(
        itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(options.ranks_per_node)]))
    )
    # Every rank takes part in making every group.
    groups = {node: new_group(options.transport, node) for node in nodes if len(node) > 1}
    my_node = next(node for node in nodes if rank in node)
    with ExitStack() as stack:
        kind = ChunkedTransport if next(model.parameters()).is_cpu else StagedTransport
        outside = kind(stack.enter_context(session()), options) if rank == my_node[0] else None
        transport: Transport | None = (
            NodeTransport(groups[my_node], outside) if my_node in groups else outside
        )
        assert transport is not None
        yield BucketedReplica(model, optimizer, options, transport)
