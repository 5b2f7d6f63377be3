"""The sizes of buckets and chunks, as docs/backends.md gives them."""

import torch

from bench.parallel.cuts import Cuts

MIB = 2**20


def of_bytes(size, dtype=torch.uint8):
    return torch.empty(size // dtype.itemsize, dtype=dtype, device="meta")


def sizes(buckets):
    return [sum(parameter.nbytes for parameter in bucket) / MIB for bucket in buckets]


def test_on_one_machine_a_bucket_has_4_mib_of_one_type_and_the_last_layers_come_first():
    cuts = Cuts(None, has_network=False, nodes=1, link_bytes_per_second=None, link_delay=0)
    parameters = [*(of_bytes(MIB) for _ in range(5)), of_bytes(2 * MIB, torch.float64), of_bytes(9 * MIB)]
    assert sizes(cuts.into_buckets(parameters)) == [9, 2, 1, 4]
    assert cuts.chunks_in(9 * MIB) == 1


def test_on_a_network_the_first_layers_have_small_buckets_and_a_chunk_takes_20_ms():
    cuts = Cuts(None, has_network=True, nodes=2, link_bytes_per_second=10**6, link_delay=0)
    buckets = cuts.into_buckets([of_bytes(MIB // 16) for _ in range(256)])
    assert sizes(buckets)[::-1][:6] == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 1]
    assert cuts.chunks_in(90_000) == 5


def test_ordered_sums_on_a_slow_link_get_no_messages_that_are_mostly_headers():
    cuts = Cuts(None, has_network=True, nodes=8, link_bytes_per_second=10**5, link_delay=0, ordered=True)
    parameters = [of_bytes(size) for size in (1000, 20_000, 64_000, 2000, 2 * MIB, 2000)]
    assert [sum(p.nbytes for p in bucket) for bucket in cuts.into_buckets(parameters[:4])] == [66_000, 21_000]
    assert cuts.into_buckets(parameters)[0] == parameters[-1:]  # its neighbour travels without a copy
    assert cuts.chunks_in(8 * 5000) == 1
    assert cuts.chunks_in(8 * 5000 + 1) == 2
    assert cuts.window_bytes == cuts.piece_bytes == 8 * 5000


def test_the_window_of_ordered_sums_holds_more_than_is_in_transit_there_and_back():
    cuts = Cuts(None, has_network=True, nodes=4, link_bytes_per_second=10**8, link_delay=0.05, ordered=True)
    assert cuts.window_bytes > 10**8 * 4 * 0.05
    assert cuts.window_bytes >= 2 * cuts.piece_bytes
