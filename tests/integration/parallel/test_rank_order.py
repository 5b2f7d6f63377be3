"""Sums in rank order give the bits of a plain program on any layout, and the verdict says just when."""

import functools

import plain
import pytest
import torch
from support import at, exhaustive, first_of, killed_at, resume, run_command

from bench import records
from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.harness.workloads.models import BranchNet
from bench.launch.contract import contract_claims
from bench.launch.prepare import prepare
from bench.report.runs import Run, conflicts
from bench.system.processes import in_child

# It has batch norm and unused parameters. Ranks accumulate, and an epoch's last step leaves some idle.
WORK = "model=branchnet dataset.samples=66 batch_size=4 global_batch=28 epochs=2 optimizer=adamw"
ORDERED = "reduction=ordered backend="


@functools.cache
def plain_weights(layout):
    sizes = {"samples": 66, "batch": 4, "per_step": 28, "epochs": 2, "ranks": sum(layout), "layout": layout}
    return in_child(lambda: plain.train(lambda: BranchNet((1, 28, 28), 10), torch.optim.AdamW, **sizes))[0]


def nodes(layout):
    return f"nproc_per_node=[{','.join(map(str, layout))}]"


CASES = [
    ("backend=serial", (2, 2)),
    ("backend=bucketed", (1, 2)),
    (f"{ORDERED}ddp", (2, 2)),
    (f"{ORDERED}allreduce", (2, 1, 1)),
    (f"{ORDERED}zero", (1, 1, 1)),
    (f"{ORDERED}fsdp", (1, 2)),
    (f"{ORDERED}fsdp backend.shard=2", (2, 2)),
    (f"{ORDERED}fsdp backend.shard=1", (1, 2)),
    ("backend=byteps", (1, 1, 1)),
]
CASES += [
    (line, layout)
    for line in ("backend=serial", "backend=bucketed", "backend=byteps", *(line for line, _ in CASES[2:6]))
    for layout in ((1, 1, 1, 1, 1), (2, 3))
]


@pytest.mark.parametrize(("line", "layout"), first_of(CASES, 7))
def test_any_layout_trains_the_model_of_a_plain_program(train, line, layout):
    record = train(f"{WORK} {line} {nodes(layout)}").record
    assert (record.verdict, record.weights_sha256) == ("identical", plain_weights(layout))
    assert record.environment["ordered"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["allreduce", "ddp", "zero", "fsdp"])
def test_the_contract_holds(backend):
    claims = contract_claims(compose(f"{ORDERED}{backend} nodes=3".split()))
    assert [claim.holds for claim in claims] == [True] * 7, claims


def test_runs_that_add_in_other_orders_do_not_contradict_each_other(train):
    """`unordered` adds all ranks in one row."""
    lines = ("nproc_per_node=[1,2]", "nproc_per_node=[1,2] reduction=unordered", "nodes=3")
    by_node, unordered, in_a_row = runs = [train(f"{WORK} backend=serial {line}") for line in lines]
    assert [run.record.verdict for run in runs] == ["identical"] * 3
    assert unordered.record.weights_sha256 == in_a_row.record.weights_sha256 == plain_weights((3,))
    assert by_node.record.weights_sha256 != plain_weights((3,))
    assert not conflicts(runs)


@pytest.mark.parametrize("command", first_of(["resume", "replay"]))
def test_a_record_of_an_earlier_release_keeps_its_sums(train, tmp_path, command):
    """Such a record has `reduction=native` for a sum in one row, and says nothing of an order."""
    line = f"{WORK} backend=serial nproc_per_node=[1,2] reduction=unordered checkpoint_every=3"
    folder = train(line, inject=killed_at(4)).folder
    stored = records.read_record(folder)
    stored.config["reduction"] = "native"
    del stored.environment["ordered"]
    records.write_record(folder, stored)
    assert Run(folder, stored).reference == (3,)
    out = folder if command == "resume" else tmp_path / "again"
    status, printed = run_command(f"{command}={folder}", f"out={out}", cwd=tmp_path)
    record = records.read_record(out)
    assert (status, record.verdict, record.weights_sha256) == (0, "identical", plain_weights((3,))), printed


def test_a_backend_that_leaves_the_order_to_its_library_is_only_equivalent(train):
    record = train(f"{WORK} backend=ddp nproc_per_node=[1,2] check=every_step").record
    assert (record.verdict, record.environment["ordered"]) == ("equivalent", False)


def test_a_declared_order_is_not_taken_on_trust(train):
    def one_bit_off(gradients, _):
        gradients[-1].copy_(gradients[-1].nextafter(2 * gradients[-1]))

    record = train(f"{ORDERED}allreduce nodes=3 steps=3", inject=at(1, [0, 1, 2], one_bit_off)).record
    assert record.verdict == "equivalent"
    assert any("its mean at step 1 was rounded otherwise" in note for note in record.notes)


@pytest.mark.parametrize("dtype", first_of(["float32", "float64"]))
def test_an_ordered_fsdp_sends_no_more_than_it_needs(train, dtype):
    record = train(f"{ORDERED}fsdp nodes=3 steps=5 batch_size=4 dtype={dtype}").record
    assert record.verdict == "identical"
    assert record.basis.bytes_sent == pytest.approx(record.basis.bytes_needed, rel=0.1)


@pytest.mark.parametrize("layout", ["nodes=4", "nodes=1 nproc_per_node=4"])
def test_sharding_groups_that_are_not_the_nodes_are_refused(layout):
    with pytest.raises(BadInput, match="Use nodes=2 nproc_per_node=2"):
        prepare(compose(f"{ORDERED}fsdp backend.shard=2 {layout}".split()))


@pytest.mark.parametrize(("layout", "verdict"), [((1, 2), "equivalent"), exhaustive((2, 1), "identical")])
def test_a_resumed_run_is_identical_only_if_it_adds_as_before(train, layout, verdict):
    cut = train(f"{WORK} {ORDERED}zero nodes=3 checkpoint_every=3", inject=killed_at(4))
    status, printed = resume(cut.folder, nodes(layout))
    record = records.read_record(cut.folder)
    assert (status, record.verdict) == (0, verdict), printed
    assert (record.weights_sha256 == plain_weights((3,))) == (verdict == "identical")
    assert any("number of ranks on a node" in note for note in record.notes) == (verdict == "equivalent")
