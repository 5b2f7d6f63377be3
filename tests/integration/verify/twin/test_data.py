"""`check` hands the twin the ranks' data however a loop feeds its model, or else says that it could not."""

import pytest
from support import ROOT

from bench.verify.twin.checklist import EPOCH

CORRECT = [
    *("repeating", "rollouts", "masked_tokens", "stacked", "interleaved", "mirrored", "stacked_outside"),
    *("lists", "in_an_object", "index_column", "mixup_in_collate", "mixup_in_loop", "fixed_size_collate"),
    *("padding_in_model", "traced_on_rank_0"),
    *("noise_for_each_sample", "numpy_noise", "on_a_thread", "evaluated_on_rank_0", "evaluated_on_shares"),
]
ONE_SHARE = "saw only one rank's share, 8 of 16 samples"


@pytest.fixture
def check_loops(check):
    """Checks some of the loops in tests/fixtures/data_loops.py."""
    script = (ROOT / "tests/fixtures/data_loops.py").read_text()
    return lambda *arguments: check(f"device=cpu steps=99 -- train.py {' '.join(arguments)}", script)


def test_correct_loops_of_every_kind_are_equivalent(check_loops):
    status, record, printed = check_loops(*CORRECT)
    assert (status, len(record.script.steps)) == (0, 2 * len(CORRECT)), printed
    assert EPOCH in record.script.checked
    assert not any(ONE_SHARE in note or "same dropout masks" in note for note in record.notes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("stacked", "coupled_samples"),
        ("lists", "coupled_samples"),
        ("index_column", "coupled_samples"),
        ("on_a_thread", "coupled_samples"),
        ("rollouts", "coupled_samples"),
        ("padding_in_model", "gradient_scale"),
        ("padding_and_ratio", "coupled_samples"),
        ("masked_tokens", "unequal_weighting"),
    ],
)
def test_a_mistake_is_named_whichever_way_the_data_comes(check_loops, name, cause):
    status, record, printed = check_loops(name, "--bug", "--long")
    assert (status, record.finding and record.finding.cause) == (3, cause), printed


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("weight_from_random", "the step draws from Python's random"),
        ("private_generator", "brought into the loss was not the ranks'"),
        ("padding_in_loss", "the twin pads to the largest"),
    ],
)
def test_a_difference_is_no_alarm_if_the_twin_had_other_data(check_loops, name, reason):
    status, record, printed = check_loops(name, "--long")
    assert (status, any(reason in note for note in record.notes)) == (5, True), printed


@pytest.mark.exhaustive
def test_the_twin_gets_each_row_once_though_it_comes_upon_some_by_itself(check_loops):
    status, record, printed = check_loops("packed", "--long")
    assert (status, len(record.script.steps)) == (0, 4), printed


@pytest.mark.exhaustive
def test_an_evaluation_of_one_ranks_share_gets_a_note(check_loops):
    status, record, _ = check_loops("evaluated_on_shares", "--bug")
    assert (status, sum(ONE_SHARE in note for note in record.notes)) == (0, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["skipped_by_accelerate", "stream_that_resumes", "stateful"])
def test_a_loader_that_resumes_drops_no_samples(check_loops, name):
    if name == "stateful":
        pytest.importorskip("torchdata")
    status, record, printed = check_loops(name)
    assert (status, len(record.script.steps)) == (0, 2), printed
    assert "it begins in the middle of an epoch" in record.script.provisos[0]
