"""The transport of `backend=byteps`, on the real servers. Each rank works out what a sum must be."""

import time
import weakref
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from summing import LENGTHS, TYPES, broken_promises, nodes_in, plain_mean, tensor_of
from support import exhaustive, on_every_rank

from bench.errors import BadInput, RunFailure
from bench.parallel.byteps.transport import connect
from bench.parallel.engine import EngineConfig

NO_MODEL = torch.nn.Module()


def options_of(spec, rank, **changes):
    layout, servers = tuple(spec.config.ranks_per_node), tuple(range(spec.config.servers or 1))
    options = EngineConfig(range(rank, rank + 1), layout, server_hosts=servers, ordered=True)
    return replace(options, **changes)


def same_bits(one, other):
    return one.view(torch.uint8).tolist() == other.view(torch.uint8).tolist()


def wrong_sums(transport, options):
    """Yield each case that is not the plain mean. The last rank pushes first, and all wait in disorder."""
    rank, ranks = options.ranks[0], options.world_size
    cases = [(length, dtype) for length in LENGTHS[:-1] for dtype in TYPES] + [(LENGTHS[-1], torch.float32)]
    tensors = [tensor_of(rank, *case) for case in cases]
    dist.barrier()
    time.sleep(0.05 * (ranks - rank))
    pendings = [transport.start_sum(tensor, "one name", ranks) for tensor in tensors]
    for pending in (pendings[::-1] if rank % 2 else pendings) * 2:
        pending.wait()
    for case, tensor in zip(cases, tensors, strict=True):
        if not torch.equal(tensor, plain_mean(nodes_in(options.ranks_per_node), *case)):
            yield f"sum of {case}"


def wrong_edges(transport, options):
    """Yield each type in which zeros lose their sign, or the smallest and largest numbers round otherwise."""
    rank, ranks = options.ranks[0], options.world_size
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        limits = torch.finfo(dtype)
        tiniest = limits.smallest_normal * limits.eps
        terms = [-0.0, 0.0 if rank else -0.0, tiniest, limits.max, -torch.inf if rank else 1]
        tensor = torch.tensor([*terms, -torch.inf if rank else torch.inf], dtype=dtype)
        transport.start_sum(tensor, "edges").wait()
        expected = torch.tensor([-0.0, 0.0, ranks * tiniest, torch.inf, -torch.inf], dtype=dtype)
        if not (same_bits(tensor[:-1], expected) and tensor[-1].isnan()):
            yield f"edges of {dtype}"

    own = torch.tensor([-0.0, torch.nan, 3.0]) if rank == 0 else torch.ones(3)
    flags = torch.tensor([rank == 0, rank > 0])
    with torch.inference_mode():
        transport.broadcast_all([own, flags], "buffers")
    if not same_bits(own, torch.tensor([-0.0, torch.nan, 3.0])) or flags.tolist() != [True, False]:
        yield "broadcast of any bits"


def wrong_beside(one, other, options):
    """Yield what goes wrong when two transports use one name, and ranks start them in different orders."""
    tensors = {one: torch.full([5000], 1.0), other: torch.full([7000], 10.0)}
    order = [one, other] if options.ranks[0] % 2 else [other, one]
    for pending in [transport.start_sum(tensors[transport], "bucket.0") for transport in order]:
        pending.wait()
    sums = [tensor.unique().tolist() for tensor in tensors.values()]
    if sums != [[options.world_size], [10 * options.world_size]]:
        yield "two transports"


def keeps_tensor(transport):
    tensor = torch.ones(1000)
    storage = weakref.ref(tensor.untyped_storage())
    pending = transport.start_sum(tensor, "dropped", 2)
    pending.wait()
    del tensor
    return storage() is not None


def all_cases(spec, rank):
    # On so slow a link the pieces are small, and the largest tensor takes more rounds than there are keys.
    options = options_of(spec, rank, has_network=True, link_bytes_per_second=5e6, cross_barrier=True)
    ordered, express = connect(NO_MODEL, options)
    native, _ = connect(NO_MODEL, options_of(spec, rank, ordered=False))
    wrong = [*wrong_sums(ordered, options), *wrong_edges(express, options)]
    wrong += [*wrong_beside(ordered, express, options), *wrong_beside(ordered, native, options)]
    wrong += broken_promises(ordered, rank, options.world_size, "cpu")
    wrong += ["keeps a tensor"] if keeps_tensor(ordered) else []
    ordered.close()
    express.close()

    wrong += [f"native {what}" for what in broken_promises(native, rank, options.world_size, "cpu")]
    # The sum would overflow if it were divided last. Nobody waits for it but `close`.
    large = torch.full([4], 2.0**15, dtype=torch.float16)
    pending = native.start_sum(large, "large", 8)
    native.close()
    pending.wait()
    return wrong if large.tolist() == [2**12 * options.world_size] * 4 else [*wrong, "divides last"]


@pytest.mark.parametrize(
    "layout", ["nproc_per_node=[1,2,1] servers=2", exhaustive("nodes=5 servers=7 backend.colocate=true")]
)
def test_the_sums_are_the_plain_ones_in_every_bit(layout, tmp_path):
    results = on_every_rank(f"backend=byteps {layout}", all_cases, tmp_path)
    assert results == [[]] * len(results)


def pushes_alone(spec, rank):
    transport, _ = connect(NO_MODEL, options_of(spec, rank, timeout=timedelta(seconds=5)))
    errors = []
    for _ in range(2 if rank else 0):
        with pytest.raises(RunFailure) as caught:
            transport.start_sum(torch.ones(10), "alone").wait()
        errors.append(str(caught.value))
    return errors


@pytest.mark.exhaustive
def test_a_sum_that_a_peer_never_starts_fails_at_the_timeout_and_so_do_later_ones(tmp_path):
    _, (first, second) = on_every_rank("backend=byteps nodes=2", pushes_alone, tmp_path)
    assert "did not answer within 5 s" in first
    assert second == first


def test_a_type_that_the_servers_cannot_add_is_refused_before_joining():
    model = torch.nn.Linear(1, 1).to(torch.float8_e4m3fn)
    with pytest.raises(BadInput, match=r"cannot add torch\.float8_e4m3fn.*bucketed"):
        connect(model, EngineConfig(range(1), (1,)))
