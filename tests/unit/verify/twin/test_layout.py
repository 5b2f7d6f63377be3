"""Where the rows of the twin's batch come from."""

import pytest
import torch

from bench.verify.twin.layout import RowLayout, Source, find_layout


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_twins_rows_are_found_among_the_ranks_under_other_padding(side):
    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    rows, order = [torch.arange(length) + 10 * length for length in (2, 3, 5, 7)], (3, 0, 2, 1)
    parts = {Source(0, 0): padded(rows[:2]), Source(0, 1): padded(rows[2:])}
    layout = find_layout(padded([rows[n] for n in order]), parts)
    assert [(row.source.rank, row.number) for row in layout.rows] == [divmod(n, 2) for n in order]
    assert find_layout(padded([rows[0], rows[1] + 1]), parts) is None


@pytest.mark.parametrize(("views", "adjacent"), [(1, 1), (2, 1), (1, 3), (3, 2)])
def test_an_unfolded_layout_is_that_of_the_same_folding_of_the_whole_batch(views, adjacent):
    def folded(samples):
        return torch.cat([samples.repeat_interleave(adjacent) + 100 * view for view in range(views)])

    shares = {Source(0, 0): torch.tensor([0, 1]), Source(0, 1): torch.tensor([2, 3, 4])}
    order = torch.tensor([3, 0, 4, 1, 2])
    layout = RowLayout(order, {source: len(share) for source, share in shares.items()})
    theirs = torch.cat([folded(share) for share in shares.values()])
    assert torch.equal(theirs[layout.unfolded(views, adjacent).order], folded(order))
