"""`bench.watch` without a process group."""

import pytest
import torch

import bench


def test_one_process_is_unchecked_and_bad_arguments_are_refused():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with bench.watch(model, optimizer) as watched:
        optimizer.step()
    assert watched.verdict == "unchecked"
    with (
        pytest.raises(bench.BadInput, match="belong together"),
        bench.watch(torch.nn.Linear(1, 1), optimizer),
    ):
        pass
    with (
        pytest.raises(bench.BadInput, match="duplicate_samples"),
        bench.watch(model, optimizer, expect="duplicates"),
    ):
        pass
    with pytest.raises(bench.BadInput, match="timeout=0"), bench.watch(model, optimizer, timeout=0):
        pass
