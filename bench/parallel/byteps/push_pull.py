"""BytePS, tuned: buckets that overlap the backward pass, summed within the node and then by push-pull."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.optim import Optimizer

from bench.parallel.bucketed import BucketedReplica
from bench.parallel.byteps.session import session
from bench.parallel.byteps.transport import ChunkedTransport, StagedTransport
from bench.parallel.engine import EngineConfig
from bench.parallel.nodes import Node
from bench.parallel.replica import Replica


def traffic(ranks_per_node: Sequence[int]) -> float:
    """A push from each node; within it, gloo's reduce (a scatter, then a gather) and a broadcast."""
    return sum(1 + 2 * (ranks - 1) + (ranks - 1) / ranks for ranks in ranks_per_node)


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    node, kind = Node(options), ChunkedTransport if next(model.parameters()).is_cpu else StagedTransport
    with ExitStack() as stack:
        outside = kind(stack.enter_context(session()), options) if node.is_first else None
        express = outside.express() if outside and options.cross_barrier else outside
        yield BucketedReplica(model, optimizer, options, node.transport(outside), node.transport(express))
