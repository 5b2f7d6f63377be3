"""A loop that is written for DDP ends in DDP's own bits, whichever lossless backend makes its exchange."""

from dataclasses import replace

import ddp_loops
import pytest
from ddp_loops import LOOPS, STEPS, trained
from support import exhaustive, on_every_rank

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.parallel.swap import refuse_unswappable, swap_ddp
from bench.records import CrossBarrier

CROSSING = "backend.cross_barrier=true backend.bucket_mb=0.001"
# The first two steps keep the barrier, and no forward pass follows the last.
CROSSED = CrossBarrier(True, STEPS - 3, None)


def swap(spec, rank, line):
    """Swap as a run with these keys would, and return the list that gets each `Swapped`."""
    config, swapped = compose(line.split()), []
    options = replace(
        spec.for_process(rank).engine_config,
        ordered=config.reduction == "ordered",
        half_precision=config.backend.compression == "fp16",
        bucket_mb=config.backend.bucket_mb,
    )
    refuse_unswappable(config)
    swap_ddp(config, options, swapped.append)
    return swapped


def assert_refused(function, reason):
    with pytest.raises(BadInput, match=reason):
        function()


@pytest.mark.parametrize(
    "lines",
    [
        [f"backend=byteps {CROSSING}", f"backend=bucketed {CROSSING}", "backend=allreduce"],
        ["backend=horovod", "backend=ddp reduction=ordered"],
        exhaustive(["backend=bucketed", "backend=bucketed reduction=unordered", "backend=ddp"]),
    ],
    ids=lambda lines: lines[0].split()[0],
)
def test_every_loop_ends_in_ddps_bits_and_crosses_where_it_can(tmp_path, lines):
    def body(spec, rank):
        expected = {name: trained(loop) for name, loop in LOOPS.items()}
        for line in lines:
            swapped = swap(spec, rank, line)
            for name, loop in LOOPS.items():
                assert trained(loop) == expected[name], (line, name)
                assert not swapped[-1].notes
                if CROSSING in line and name not in ddp_loops.ROUND_THE_WRAPPER:
                    assert swapped[-1].cross_barrier().crossed, (line, name)
            if CROSSING in line:
                assert swapped[0].cross_barrier() == CROSSED
            elif "bucketed" not in line:
                assert swapped[0].cross_barrier() is None
        return len(expected)

    assert on_every_rank(f"{lines[0]} nodes=2", body, tmp_path) == [len(LOOPS)] * 2
