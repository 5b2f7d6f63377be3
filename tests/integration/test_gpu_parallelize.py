"""`bench.parallelize` on GPUs, in users' own loops and against a plainly written exchange."""

import own_loops
import pytest
from gpu_marks import choose, enough_gpus, needs  # noqa: F401 (a fixture)

from tests.integration.parallel.test_parallelize import CROSSING, assert_same, launch

# The last one also uses another GPU than its own.
LOOPS = [
    *("plain", "scheduled", "accumulating", "zeroing_in_place", "clipping", "scaling"),
    *("scaling_a_fused_step", "reading_gradients", "choosing_an_expert", "channels_last", "evaluating"),
    *("saving_and_loading", "two_models", "checkpointing", "averaging_in_a_side_stream"),
    *("computing_in_two_streams", "with_another_gpu_current"),
]
BARRIER = {"cross_barrier": False, "bucket_mb": 0.001}


def assert_plain(folder, settings, ranks, loops=LOOPS):
    by_rank = launch(folder, settings, loops, ranks)
    for name in loops:
        assert_same(by_rank, name, within=1e-5 if name == "clipping" else 0)
    for results in by_rank:
        found = results[loops[0]]["ours"]
        if settings["gpus_over"] == "nccl":  # gloo's own threads may touch the first GPU
            assert len(found["gpus"]) == 1, "a rank takes no memory on another's GPU"
        assert found["barriers"][0]["steps"] == (own_loops.STEPS - 3 if settings["cross_barrier"] else 0)


def named(settings):
    return " ".join(str(value) for key, value in settings.items() if key != "bucket_mb")


@needs(1)
@pytest.mark.parametrize("settings", [CROSSING, BARRIER, CROSSING | {"backend": "byteps"}], ids=named)
def test_three_ranks_over_gloo_have_the_plain_bits(tmp_path, settings):
    assert_plain(tmp_path, settings | {"gpus_over": "gloo"}, ranks=3)


@needs(2)
@pytest.mark.parametrize("settings", [choose(CROSSING), BARRIER, CROSSING | {"backend": "byteps"}], ids=named)
def test_two_ranks_over_nccl_have_the_plain_bits(tmp_path, settings):
    assert_plain(tmp_path, settings | {"gpus_over": "nccl"}, ranks=2)


@needs(3)
@pytest.mark.parametrize("settings", [CROSSING, BARRIER | {"backend": "byteps"}], ids=named)
def test_three_ranks_over_nccl_have_them_in_rank_order(tmp_path, settings):
    assert_plain(tmp_path, settings | {"gpus_over": "nccl", "reduction": "ordered"}, ranks=3)


@needs(1)
@pytest.mark.parametrize("reduction", ["native", "ordered"])
def test_one_rank_runs_over_nccl(tmp_path, reduction):
    assert_plain(tmp_path, CROSSING | {"gpus_over": "nccl", "reduction": reduction}, ranks=1)


@needs(1)
@pytest.mark.parametrize(("transport", "ranks"), [("gloo", 3), ("nccl", 1)])
def test_sparse_gradients_and_a_recurrent_layer_have_the_plain_bits(tmp_path, transport, ranks):
    assert_plain(tmp_path, CROSSING | {"gpus_over": transport}, ranks, ["sparse", "unused_and_tied"])
