"""Sparse gradients in our own loop: they travel as sparse, and give the bits of a plain program."""

import functools

import plain
import pytest
import tables
import torch
from support import at, exhaustive, first_of, killed_at, on_every_rank, resume

from bench import records
from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.prepare import prepare
from bench.parallel.sparse import SparseExchange
from bench.system.processes import in_child

MODEL = "model=custom model.factory=tables:Tables"
# Each epoch's last step has two micro-batches, and so leaves the later ranks idle.
WORK = f"{MODEL} dataset.samples=62 batch_size=4 global_batch=28 epochs=2 lr=0.1"
OPTIMIZERS = {
    "momentum": ("optimizer.momentum=0.5", functools.partial(torch.optim.SGD, momentum=0.5)),
    "adagrad": ("optimizer=custom optimizer.factory=torch.optim:Adagrad", torch.optim.Adagrad),
    "adam": (
        "optimizer=custom optimizer.factory=torch.optim:SparseAdam model.args.dense=false",
        torch.optim.SparseAdam,
    ),
}


def plain_weights(optimizer, layout):
    build = functools.partial(tables.Tables, dense=optimizer != "adam")
    optimize = functools.partial(OPTIMIZERS[optimizer][1], lr=0.1)
    sizes = {"samples": 62, "batch": 4, "per_step": 28, "epochs": 2}
    return in_child(lambda: plain.train(build, optimize, ranks=sum(layout), layout=layout, **sizes))[0]


def nodes(layout):
    return f"nproc_per_node=[{','.join(map(str, layout))}]"


@pytest.mark.parametrize(
    ("backend", "optimizer", "layout"),
    first_of(
        [
            ("ddp", "adam", (1, 1)),
            ("bucketed", "adagrad", (1, 2)),
            ("ddp reduction=ordered", "momentum", (1, 2)),
            ("serial", "momentum", (2, 2)),
            ("allreduce reduction=ordered", "adam", (1, 1, 1)),
            ("byteps", "momentum", (2, 2)),
            ("bucketed", "adam", (1, 1, 1)),
            ("ddp", "adagrad", (1,)),
            ("serial", "adam", (1,)),
            ("bucketed", "momentum", (1,)),
        ],
        4,
    ),
)
def test_they_train_the_model_of_a_plain_program(train, backend, optimizer, layout):
    record = train(f"{WORK} {OPTIMIZERS[optimizer][0]} {nodes(layout)} backend={backend}").record
    assert (record.verdict, record.weights_sha256) == ("identical", plain_weights(optimizer, layout))


def test_the_exchange_takes_whatever_the_ranks_have(tmp_path):
    def rows(indices, values):
        indices, values = torch.tensor(indices, dtype=torch.int64), torch.tensor(values)
        shape = (-1, 2) if len(indices) == 1 else (-1,)
        return torch.sparse_coo_tensor(indices, values.view(shape), (3, 2), check_invariants=True)

    twice, empty = rows([[2, 2]], [3.0, 6.0, 3.0, 0.0]), rows([[]], [])
    cases = [
        [None, None, None],
        [None, empty, twice],
        [rows([[0]], [0.0, 0.0]), twice, twice],
        [rows([[0], [1]], [3.0]), None, rows([[0, 2], [1, 0]], [3.0, 9.0])],
        [twice, torch.full((3, 2), 3.0), None],
    ]

    def means(spec, rank):
        exchange, found = SparseExchange(spec.for_process(rank).engine_config), []
        for gradients in cases:
            parameter = torch.zeros(3, 2, requires_grad=True)
            parameter.grad = gradients[rank]
            mean = exchange.mean(parameter)
            if mean is not None:
                mean = [mean.indices().tolist(), mean.values().tolist()] if mean.is_sparse else mean.tolist()
            found.append(mean)
        return found

    expected = [
        None,
        [[[2]], [[2, 2]]],
        [[[0, 2]], [[0, 0], [4, 4]]],
        [[[0, 2], [1, 0]], [2, 3]],
        [[1, 1], [1, 1], [3, 3]],
    ]
    assert on_every_rank("nodes=3", means, tmp_path) == [expected] * 3


@pytest.mark.parametrize("backend", first_of(["ddp", "bucketed", "allreduce"]))
def test_only_the_touched_rows_are_sent_and_held(train, backend):
    """Without shuffling, each rank has the same 64 digits in every step."""
    line = f"{MODEL} model.args.rare=false nodes=3 dataset.samples=192 batch_size=64 shuffle=false steps=5"
    record = train(f"{line} backend={backend}").record
    rows = tables.words(plain.digits("train", 192)[0])
    row_bytes, head = 3 * (8 + 4 * tables.WIDTH), 4 * 110
    sent_rows = sum(len(of_rank.unique()) for of_rank in rows.split(64))
    assert record.agrees
    assert record.basis.bytes_needed == 2 * sent_rows * row_bytes + 4 * head
    assert record.basis.bytes_sent == pytest.approx(record.basis.bytes_needed, rel=0.15)
    assert record.memory_needed.gradients == len(rows.unique()) * row_bytes + head
    assert (
        record.memory_needed.gradients <= record.memory[0].gradients <= 64 * tables.WORDS * row_bytes + head
    )


@pytest.mark.parametrize(
    ("mistake", "step", "words"),
    [
        (tables.with_a_row_of_zeros, 1, "which are not the"),
        (tables.with_rows_swapped, 4, "the checksum of plain"),
        exhaustive(tables.with_rows_swapped, 1, "plain"),
    ],
)
def test_a_wrong_sparse_exchange_is_different(train, mistake, step, words):
    finding = train(f"{MODEL} steps=7", inject=at(step, [0, 1], mistake)).record.finding
    assert (finding.step, finding.tensor, words in finding.message) == (step, "plain", True), finding


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("sum_not_mean", "gradient_scale"),
        ("dropped_rank", "missing_rank"),
        ("skip_reduce", "not_reduced"),
        ("mean_of_means global_batch=96", "unequal_weighting"),
    ],
)
def test_faults_get_their_causes(train, fault, cause):
    line = f"{MODEL} model.args.dense=false steps=3 fault={fault}"
    assert train(line).record.finding.cause == cause


@pytest.mark.parametrize("optimizer", first_of(OPTIMIZERS))
def test_a_resumed_run_has_the_optimizers_sparse_state(train, optimizer):
    cut = train(f"{WORK} {OPTIMIZERS[optimizer][0]} checkpoint_every=4", inject=killed_at(5))
    status, printed = resume(cut.folder)
    record = records.read_record(cut.folder)
    assert (status, record.verdict, record.resumed[0].step) == (0, "identical", 4), printed
    assert record.weights_sha256 == plain_weights(optimizer, (1, 1))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("backend=fsdp", "which backend=fsdp cannot send"),
        ("backend=ddp_powersgd", "which backend=ddp_powersgd cannot send"),
        ("reduction=exact", "reduction=exact sums only dense ones"),
        ("backend.compression=fp16", "shortens only dense ones"),
        ("clip=1", "clip=1.0 takes the norms of dense ones"),
        ("lr_scaling=adascale", "lr_scaling=adascale takes the norms of dense ones"),
        ("paced=true", "would send the whole table"),
        ("optimizer=adamw", "AdamW failed in step"),
        ("optimizer.weight_decay=0.1", "SGD failed in step"),
        ("model.factory=tables:Fickle", "only in some passes"),
    ],
)
def test_what_cannot_take_them_is_refused_before_the_start(line, words):
    with pytest.raises(BadInput, match=words):
        prepare(compose([*MODEL.split(), *line.split()]))
