"""`check` follows models, weights and optimizers as scripts really use them. The loops are in a fixture."""

import shutil

import pytest
from support import ROOT
from written_loops import UPDATES

from bench.verify.twin import checklist, in_step

CORRECT = [
    *("dummy_passes", "broadcast_by_hand", "counts_flops", "resumed"),
    *("averaged_copy", "copy_on_rank_0", "loss_calls_model", "uncalled_module", "functional", "sharded"),
    *("sliced_sgd", "sliced_adam", "shares_of_the_loss", "through_parent"),
    *("in_backward", "contained", "master_copies"),
]


@pytest.fixture
def check_loops(check, work):
    shutil.copy(ROOT / "tests/fixtures/written_loops.py", work)

    def check_loops(*loops, ranks=2):
        keys = f"device=cpu ranks={ranks} steps={UPDATES * len(loops)}"
        return check(f"{keys} -- written_loops.py {' '.join(loops)}")[1]

    return check_loops


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_every_update_of_the_correct_loops_is_compared(check_loops, ranks):
    record = check_loops(*CORRECT, ranks=ranks)
    assert (record.verdict, len(record.script.steps)) == ("equivalent", UPDATES * len(CORRECT)), record.notes
    assert checklist.UPDATES in record.script.checked
    assert in_step.NOTE.message in record.notes


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("loop", "cause", "words"),
    [
        ("dummy_passes:no_broadcast", "replicas_differ", "0.weight"),
        ("averaged_copy:teacher", "replicas_differ", "copy."),
        ("uncalled_module:no_exchange", "not_reduced", "Linear:weight"),
        ("resumed:on_rank_0", "replicas_differ", "exp_avg"),
        ("sliced_sgd:sum", "gradient_scale", "is 2 times one process's"),
        ("sliced_sgd:wrong_shard", "optimizer_update", "exchanges inside its step"),
        ("sliced_adam:missing_rank", "optimizer_update", "exchanges inside its step"),
    ],
)
def test_a_mistake_in_such_a_loop_is_named(check_loops, loop, cause, words):
    finding = check_loops(loop).finding
    assert (finding.cause, words in finding.message) == (cause, True), finding.message


@pytest.mark.exhaustive
@pytest.mark.parametrize(("loop", "kind"), [("sharded:by_tensor", "tensor"), ("pipeline", "pipeline")])
def test_another_kind_of_parallelism_is_unchecked_for_that_reason(check_loops, loop, kind):
    record = check_loops(loop)
    assert record.verdict == "unchecked"
    assert any(kind in note and "Only data parallelism" in note for note in record.notes), record.notes
