"""`compare` on real runs."""

import pytest
from reporting import run_here


@pytest.mark.parametrize(
    ("other", "status", "said"),
    [
        ("ddp", 0, "yes, in every bit"),
        ("seed", 0, "no: they differ in seed"),
        ("wrong", 3, "no: B is different: at step 0"),
        ("failed", 1, "is left out: diverged"),
    ],
)
def test_compare_says_whether_it_is_the_same_model(real, other, status, said):
    found, printed = run_here("compare", "ddp", other, cwd=real)
    assert (found, said in printed) == (status, True), printed


def test_compare_lists_what_differs_and_gives_no_verdict_on_speed_from_one_launch(real):
    printed = run_here("compare", "ddp", "three", cwd=real)[1]
    for said in (
        "same model   yes",
        "too few launches",
        "nodes: 2 in A, 3 in B",
        "ranks_per_node: [1,1] in A",
    ):
        assert said in printed


def test_a_backend_that_became_lossy_does_not_pass_the_gate(real):
    status, printed = run_here("compare", "ddp", "lossy", "--threshold", "5%", cwd=real)
    assert (status, "approximately: B is lossy" in printed) == (3, True), printed
