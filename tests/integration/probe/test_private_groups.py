"""torch's private names for a process group's timeout and name."""

from datetime import timedelta

import pytest
import torch.distributed as dist

from bench.probe.private.groups import skip_group_names, timeout_of
from bench.system.processes import in_child


@pytest.mark.parametrize("level", [dist.DebugLevel.OFF, dist.DebugLevel.DETAIL])
def test_a_groups_timeout_is_read_and_names_are_skipped(level, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def observe():
        dist.set_debug_level(level)
        timeout = timedelta(seconds=77)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        skip_group_names(40)
        return timeout_of(dist.group.WORLD, "cpu").total_seconds(), dist.new_group().group_name

    assert in_child(observe) == (77, "41")
