"""From a model's output to its loss and its accuracy."""

import pytest
import torch

from bench.harness.workloads.objective import Objective, Targets


def test_a_language_model_that_shifts_its_own_labels_gets_its_true_accuracy():
    def perfect(tokens):
        logits = 30 * torch.nn.functional.one_hot(tokens.roll(-1, 1), 9).float()
        return {"logits": logits, "loss": torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])}

    tokens = torch.arange(5)[None]
    assert Objective().hits(perfect, (tokens, tokens)) == (4, 4)
    with pytest.raises(TypeError, match="one clear axis"):
        Objective().loss(lambda x: torch.zeros(1, 5, 5), (tokens, tokens))


@pytest.mark.parametrize(("shifted", "count"), [(False, 3), (True, 1)])
def test_targets_are_the_labels_that_are_neither_ignored_nor_shifted_out(shifted, count):
    labels = torch.tensor([[4, 2, -100], [7, -100, -100]])
    assert Targets(shifted=shifted).count({"input_ids": labels, "labels": labels}) == count
