"""`bytes_sent` is the mean over whole steps, wherever in them a backend sends."""

import pytest
from support import exhaustive

CONVNET = 87_360  # the bytes of its weights
# Each of two ranks sends the whole model once in a ring's all-reduce.
ONE_EXCHANGE = 2 * CONVNET


def test_an_exchange_in_a_hook_of_the_optimizer_on_every_eighth_step_is_counted(train):
    record = train("backend=custom backend.factory=meddling:LocalSteps steps=16 batch_size=4").record
    assert record.verdict == "different"  # and so the checks ended at step 0
    assert record.basis.bytes_sent == pytest.approx(ONE_EXCHANGE / 8, rel=0.01)


@pytest.mark.exhaustive
def test_the_figure_is_what_the_links_carried(train):
    """The difference of two runs leaves out what the links carry before the first step."""
    line = "backend=custom backend.factory=meddling:LocalSteps batch_size=4 launcher=emulated link=1gbit"
    short, long = (train(f"{line} steps={steps}").record for steps in (16, 96))
    carried = sum(a.bytes_sent - b.bytes_sent for a, b in zip(long.links, short.links, strict=True))
    # The links also carry the headers of the packets.
    assert 1 <= carried / 80 / long.basis.bytes_sent < 1.1


@pytest.mark.parametrize(
    "line",
    [exhaustive("backend=bucketed backend.cross_barrier=true"), exhaustive("backend=ddp checkpoint_every=2")],
)
def test_neither_overlap_nor_lockstep_s_own_messages_change_it(train, line):
    assert train(f"{line} steps=9 batch_size=4").record.basis.bytes_sent == pytest.approx(
        ONE_EXCHANGE, rel=0.02
    )


@pytest.mark.exhaustive
def test_the_weights_that_a_test_gathers_are_no_part_of_a_step(train):
    line = "backend=fsdp steps=9 batch_size=4 dataset.samples=24 dataset.test_samples=8"
    plain, tested = (train(f"{line} {more}").record.basis.bytes_sent for more in ("", "test_every=1"))
    assert tested == plain
