"""`bench.parallelize` gives the bits of a plainly written exchange, whatever the loop does."""

import json
import os
import subprocess
import sys

import own_loops
import pytest
from support import ROOT, exhaustive

RANKS = 3
CROSSING = {"cross_barrier": True, "bucket_mb": 0.001}
# Across the barrier, the norm comes from the ranks' slices.
CLIP_BY_NORM = ("clipping", "clipping_while_one_rank_logs")


def launch(folder, settings, names=(), ranks=RANKS):
    """Return what each rank saw of each loop."""
    command = [sys.executable, ROOT / "tests/fixtures/own_loops.py", folder, str(ranks), json.dumps(settings)]
    subprocess.run([*command, *names], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=900)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def assert_same(by_rank, name, within=0):
    ours, plain = ([results[name][way] for results in by_rank] for way in ("ours", "plain"))
    assert len({found["hash"] for found in ours}) == 1, name
    for found, expected in zip(ours, plain, strict=True):
        for part in ("weights", "seen"):
            assert found[part] == [v and pytest.approx(v, rel=within, abs=within) for v in expected[part]], (
                name
            )


def test_every_loop_has_the_plain_bits_crosses_where_it_can_and_is_refused_where_it_must_be(tmp_path):
    by_rank = launch(tmp_path, CROSSING)
    for name in own_loops.LOOPS:
        assert_same(by_rank, name, within=1e-5 if name in CLIP_BY_NORM else 0)
    # The rank that has waited for its gradients finds the very norms that the others take from the slices.
    assert len({by_rank[0][name]["ours"]["hash"] for name in CLIP_BY_NORM}) == 1

    barriers = {name: by_rank[0][name]["ours"]["barriers"][-1] for name in own_loops.LOOPS}
    # The first two steps keep the barrier, and no forward pass follows the last.
    crossing = {"crossed": True, "steps": own_loops.STEPS - 3, "reason": None}
    for name in (
        *("plain", "scheduled", "accumulating", "zeroing_in_place", "clipping", "hooking_gradients"),
        *("unused_and_tied", "channels_last", "evaluating", "several_optimizers", "unfreezing"),
        *("wrapping_again", "checkpointing", "using_weights_elsewhere", "sparse", "with_a_closure"),
    ):
        assert barriers[name] == crossing, name
    assert by_rank[1]["clipping_while_one_rank_logs"]["ours"]["barriers"] == [crossing]
    for name, reason in {
        "clipping_while_one_rank_logs": "reads the gradient of 0.weight",
        "scaling": "reads the gradient",
        "keeping_its_gradients": "keeps the gradient of",
        "hooking_the_optimizer": "the optimizer has hooks",
        "averaging": "before the next forward pass",
        "averaging_through_views": "something else refers to 0.weight",
        "keeping_the_optimizers_state": "keeps the optimizer's state",
        "round_the_wrapper": "does not call the model",
        "reading_a_weight_unseen": "reads shift unseen",
        "scripted": "unseen",
        "compiled": "compiled code",
    }.items():
        assert reason in barriers[name]["reason"], name

    refusals = {
        "stepping_under_no_sync": "outside no_sync()",
        "stepping_in_the_pass": "after backward()",
        "training_a_stranger": "a tensor of shape [3] that was not in the model",
        "training_a_copy": "a copy of a parallelized model",
        "unlike_models": "of shape [1, 8] where rank 1 has weight, a trainable torch.float32 of shape [2, 8]",
        "setting_gradients_by_hand": "Use backward()",
        "setting_a_second_optimizers_gradients_by_hand": "1.0.bias has not been averaged",
        "copying_a_listed_weight_by_a_constructor": "Read weight.detach() in its place",
        "skipping_a_step_on_one_rank": "different numbers of updates",
        "resizing_later": "size, type or device has changed",
        "joining": "has no join()",
        "converting_later": "type or device has changed",
        "reading_a_weight_unseen_later": "read shift before its update",
        "going_on_after_an_error": "no longer pair up",
    }
    for results in by_rank:
        for name in own_loops.REFUSED:
            assert refusals[name] in results[name]["ours"]["error"]


@pytest.mark.quick
def test_with_the_barrier_clipping_too_has_the_plain_bits_and_little_is_imported(tmp_path):
    names = ["plain", "clipping", "unused_and_tied", "evaluating", "keeping_its_gradients"]
    by_rank = launch(tmp_path, {}, names)
    for name in names:
        assert_same(by_rank, name)
    assert "without a network" in by_rank[0]["plain"]["ours"]["barriers"][0]["reason"]
    heavy = ("bench.harness", "bench.launch", "bench.verify", "hydra", "pandas", "torchvision")
    assert not [name for name in by_rank[0]["modules"] if name.startswith(heavy)]


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        exhaustive({"backend": "byteps", **CROSSING}, 3),
        exhaustive({"reduction": "unordered", **CROSSING}, 2),
        exhaustive({"cross_barrier": False}, 5),
    ],
)
def test_every_loop_has_the_plain_bits_under_the_other_settings(tmp_path, settings, ranks):
    by_rank = launch(tmp_path, settings, own_loops.LOOPS, ranks)
    for name in own_loops.LOOPS:
        assert_same(by_rank, name)
