"""Hashes and checksums as a GPU takes them, in rows, against what they must equal."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from other_device import Elsewhere, _Mode

from bench.verify.replay import digests

SIZES = st.lists(st.sampled_from([0, 1, 5, 4095, 4096, 4097, 3 * 4096, 20_000]), min_size=1, max_size=4)


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digests, "_ROWS_AT_ONCE", 3)
        yield
    for cached in (digests._layouts, digests._zeros, digests._signs, digests._column_keys):
        cached.cache_clear()


def on_the_device(start, tensors):
    with _Mode():
        return start([None if tensor is None else Elsewhere(tensor) for tensor in tensors])()


def hashes(tensors):
    """Return a list with None where there is no tensor."""
    found = on_the_device(lambda listed: digests.start_hashes(dict(enumerate(listed))), tensors)
    return [found.get(place) for place in range(len(tensors))]


def drawn(sizes, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [(100 * torch.randn(size, generator=generator)).to(dtype) for size in sizes]


@settings(max_examples=40)
@given(
    SIZES,
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8]),
    st.data(),
)
def test_one_bit_changes_its_tensors_hash_and_no_other(sizes, dtype, data):
    tensors = drawn([*sizes, 9000], 0, dtype)
    before = hashes([None, *tensors])[1:]
    assert hashes(tensors[::-1]) == before[::-1]  # wherever it lies
    place = data.draw(st.sampled_from([n for n, tensor in enumerate(tensors) if len(tensor)]))
    raw = tensors[place].view(torch.uint8)
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    after = hashes(tensors)
    assert [n for n in range(len(tensors)) if before[n] != after[n]] == [place]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_changes_that_cancel_in_a_plain_sum_change_the_hash(dtype):
    (tensor,) = drawn([4 * 4096], 1, dtype)
    alike = [
        tensor,
        -tensor,
        tensor.roll(4096),
        tensor.roll(3 * 4096),
        tensor.flip(0),
        torch.cat([tensor, torch.zeros(1)]),
    ]
    assert len(set(hashes(alike))) == len(alike)


@settings(max_examples=30)
@given(SIZES)
def test_a_checksum_is_linear_and_comes_with_the_squared_norm(sizes):
    left, right = drawn(sizes, 0, torch.float64), drawn(sizes, 1, torch.float64)
    means = [(a + b) / 2 for a, b in zip(left, right, strict=True)]
    of_left, of_right = (
        on_the_device(digests.start_sums, left),
        on_the_device(digests.start_sums, right[::-1])[::-1],
    )
    assert on_the_device(digests.start_sums, means)[:, 0] == pytest.approx((of_left + of_right)[:, 0] / 2)
    assert of_left[:, 1] == pytest.approx([np.square(tensor.numpy()).sum() for tensor in left])


def test_every_element_counts_once_in_a_checksum_and_rows_have_signs_of_their_own():
    checksums = on_the_device(digests.start_sums, list(torch.eye(40)[:, :, None] * torch.eye(4096)[7]))[:, 0]
    assert set(checksums) == {-1, 1}


@settings(max_examples=25)
@given(st.lists(st.integers(0, 70_000), max_size=3), st.booleans())
def test_the_checksums_of_shards_add_up_to_the_whole_tensors(cuts, on_cpu):
    (whole,) = drawn([70_000], 0, torch.float64)
    starts = sorted([0, *cuts])

    def sums(tensors, starts):
        start = functools.partial(digests.start_sums, starts=starts)
        return start(tensors)() if on_cpu else on_the_device(start, tensors)

    assert sums(whole.tensor_split(starts[1:]), starts).sum(0) == pytest.approx(sums([whole], [0])[0])


@pytest.mark.parametrize("axes", [1, 2])
def test_a_sparse_tensor_has_the_checksum_and_norm_of_its_dense_form(axes):
    generator, shape = torch.Generator().manual_seed(0), (9000, 7)
    indices = torch.stack([torch.randint(size, [500], generator=generator) for size in shape[:axes]])
    values = torch.randn(500, *shape[axes:], dtype=torch.float64, generator=generator)
    sparse = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    of_sparse, of_dense = digests.start_sums([sparse, sparse.to_dense()])()
    assert of_sparse == pytest.approx(of_dense, rel=1e-12)
