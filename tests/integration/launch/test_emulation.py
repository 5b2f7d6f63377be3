"""Emulated hosts, on real namespaces and the real shaper."""

import ctypes
import json
import os

import numpy as np
import psutil
import pytest
from support import LOSSLESS, exhaustive, run_command, verdict_under

from bench.launch.emulation import try_emulation
from bench.system import namespaces
from bench.system.processes import in_child

MB = 1e6


def wire_load(record, steps):
    """Gradients of 1 MB sent by each host in a step, headers included."""
    return np.array([link.bytes_sent for link in record.links]) / MB / steps


@pytest.mark.parametrize("backend", ["ddp", exhaustive("byteps")])
def test_a_run_over_shaped_links_trains_the_same_model(train, backend):
    before = set(psutil.Process().children(recursive=True))
    local = train(f"backend={backend} steps=4").record
    emulated = train(
        f"backend={backend} steps=4 launcher=emulated link=[20mbit,1gbit,1gbit] link_delay=2ms"
    ).record
    assert (emulated.origin, emulated.verdict) == ("emulated", "identical")
    assert emulated.weights_sha256 == local.weights_sha256
    assert set(psutil.Process().children(recursive=True)) == before
    # Bounds that hold however slow the machine is: a shaper and a delay can only hold packets back.
    slow = emulated.links[0]
    assert slow.round_trip >= 2 * 0.002
    assert min(slow.achieved_up, slow.achieved_down) > 0
    assert slow.bytes_sent > 4 * 87_360


def test_a_link_holds_the_exchange_to_its_rate_from_the_step_at_which_it_changes(train):
    line = (
        "model=payload model.mb=0.25 launcher=emulated link=1gbit link_changes=[{step:2,host:1,link:10mbit}]"
    )
    seconds = train(f"{line} steps=4 check=none").steps["seconds"]
    assert (seconds[2:] > 0.95 * 0.25 * MB * 8 / 10e6).all()


@pytest.mark.parametrize(
    ("line", "sent"),
    [
        exhaustive("backend=bucketed nodes=4", [1.5] * 4),
        ("backend=bucketed nproc_per_node=[3,2]", [1, 1]),  # a flat ring would send 1.6
        exhaustive("backend=byteps nodes=3 servers=3", [1] * 6),
        exhaustive("backend=byteps nodes=4 servers=6 backend.colocate=true", [1.2] * 6),
        ("backend=byteps nproc_per_node=[3,2]", [1, 1, 2]),
        # An all-reduce and an all-gather. Nothing of DeepSpeed's may go through shared memory.
        ("backend=deepspeed nodes=3", [2] * 3),
        exhaustive("backend=fsdp nodes=3", [2] * 3),
    ],
)
def test_each_host_sends_what_the_algorithm_needs_and_none_of_the_verifiers_evidence(train, line, sent):
    record = train(f"{line} model=payload model.mb=1 launcher=emulated link=400mbit steps=20").record
    assert record.verdict == verdict_under(record.config["backend"]["name"])
    # BytePS pushes each key once more to set it up.
    assert wire_load(record, 20) == pytest.approx(np.array(sent) * 1.08, rel=0.08)


@pytest.mark.exhaustive
def test_a_wrapper_sends_for_each_rank_of_a_node_and_says_so(train):
    line = (
        "backend=byteps_optimizer nproc_per_node=[3,1] model=payload model.mb=1 launcher=emulated link=1gbit"
    )
    record = train(f"{line} steps=20").record
    assert wire_load(record, 20) == pytest.approx(np.array([3, 1, 4]) * 1.08, rel=0.08)
    assert any("do not rank" in note for note in record.notes)


@pytest.mark.exhaustive
def test_sixteen_hosts_work(train):
    record = train(
        "backend=byteps nodes=8 servers=8 model=payload model.mb=0.1 launcher=emulated link=50mbit steps=1"
    ).record
    assert (record.verdict, len(record.links)) == ("identical", 16)


def test_emulation_needs_no_root():
    def as_nobody():
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(65534)
            os.setuid(65534)
            ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which a real user's process is
        try_emulation.__wrapped__()
        return os.geteuid()

    assert in_child(as_nobody) != 0


def test_a_kernel_that_refuses_namespaces_is_bad_input_and_nothing_runs_unshaped(tmp_path):
    def forbidden():
        namespaces.unshare_user(as_root=True)
        with open("/proc/sys/user/max_user_namespaces", "w") as limit:  # noqa: PTH123
            limit.write("0")  # for the namespace just made, and no other
        try_emulation.cache_clear()
        return run_command("launcher=emulated", "link=1gbit", cwd=tmp_path)

    status, printed = in_child(forbidden)
    assert status == 2
    assert "the kernel refuses user and network namespaces" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", [name if name == "ddp" else exhaustive(name) for name in LOSSLESS])
def test_paced_compute_has_the_real_shapes_and_its_exchange_is_checked(train, backend):
    run = train(f"backend={backend} model=branchnet paced=true paced_speed=1000 nodes=3 steps=5")
    assert (run.record.verdict, run.origin, run.record.loss) == (verdict_under(backend), "local, paced", None)
    layers = json.loads((run.folder / "timeline.json").read_text())["layers"]
    assert [layer["shape"] for layer in layers[:3]] == [[8, 1, 4, 4], [8], [8]]
    assert max(layers, key=lambda layer: layer["turn"])["name"] == "conv.weight"
    assert sum(layer["forward"] + layer["backward"] for layer in layers) == pytest.approx(32 / 1000)
    assert (run.steps["forward"] + run.steps["backward"] >= 0.99 * 32 / 1000).all()  # a sleep is never short


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("dropped_rank", "missing_rank"),
        ("stale_gradient", "stale_gradient"),
        ("corrupt_elements", "corrupt_gradient"),
    ],
)
def test_stand_in_gradients_differ_by_rank_step_and_element(train, fault, cause):
    assert train(f"model=payload model.mb=0.1 nodes=3 steps=2 fault={fault}").record.finding.cause == cause
