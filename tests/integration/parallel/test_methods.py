"""Top-k and local SGD are what their papers define, and any lossy method is held to what it must still do."""

import inspect
import shutil

import plain
import plain_methods
import pytest
import torch
from support import carried_on, exhaustive, first_of, killed_at, run_command
from torch import optim

from bench.config.request import Request
from bench.errors import BadInput
from bench.parallel.methods import engines, local_sgd, topk
from bench.records import read_record
from bench.report.runs import Run

TOPK = "backend=topk backend.ratio=0.05"
LOCAL = "backend=local_sgd backend.period=3"
DILOCO = f"{LOCAL} backend.outer_lr=0.7 backend.outer_momentum=0.9"
OWN = "backend=custom backend.lossy=true backend.factory=lossy_backends:"
PARAMETERS = 21_840  # of convnet


@pytest.mark.parametrize(
    ("line", "method"),
    [
        pytest.param(TOPK, lambda: plain_methods.TopK(0.05), marks=pytest.mark.quick),
        exhaustive(LOCAL, lambda: plain_methods.DiLoCo(3)),
        (DILOCO, lambda: plain_methods.DiLoCo(3, 0.7, 0.9)),
    ],
)
def test_three_ranks_train_the_model_of_a_plain_program(train, line, method):
    """Each epoch ends in a short step, which leaves rank 2 idle."""
    work = "nodes=3 dataset.samples=110 batch_size=8 epochs=2 optimizer.momentum=0.5 clip=1 save_model=true"
    run, method = train(f"{line} {work}"), method()
    sizes = {"samples": 110, "batch": 8, "per_step": 24, "epochs": 2, "ranks": 3}
    _, losses, _ = plain.train(
        plain.convnet, lambda p: optim.SGD(p, 0.05, 0.5), clip=1, method=method, **sizes
    )
    assert run.record.verdict == "approximate"
    assert run.steps["loss"].tolist() == pytest.approx(losses, rel=1e-6)
    saved = torch.load(run.folder / "model.pt").values()
    torch.testing.assert_close(list(saved), list(method.models[0].parameters()), rtol=0, atol=1e-6)


def test_the_drift_is_that_of_the_plain_programs_replicas(train):
    method = plain_methods.DiLoCo(100)
    plain.train(
        plain.convnet, lambda p: optim.SGD(p, 0.05), samples=64, batch=8, per_step=16, epochs=1, method=method
    )
    weights = torch.stack(
        [torch.nn.utils.parameters_to_vector(m.parameters()) for m in method.models]
    ).detach()
    drift = (weights[0] - weights.mean(0)).norm() / weights.mean(0).norm()
    record = train("backend=local_sgd backend.period=4 dataset.samples=64 batch_size=8 epochs=1").record
    assert record.basis.drift == pytest.approx(float(drift), rel=0.15)  # A sketch has 251 numbers a tensor.


@pytest.mark.parametrize(
    ("line", "payload"),
    # An all-gather sends each message to both other ranks, and a ring sends everything 2 * 2 times.
    [(TOPK, 12 * 3 * 2 * 8 * 0.05 * PARAMETERS), (LOCAL, 4 * 4 * 4 * PARAMETERS)],
)
def test_the_readings_have_the_bytes_that_the_method_must_send(train, line, payload):
    record = train(f"{line} nodes=3 steps=12 batch_size=4 test_every=1 dataset.test_samples=10").record
    assert payload < record.readings[-1].bytes_sent < 1.1 * payload  # with gloo's headers
    assert record.basis.bytes_sent == pytest.approx(record.readings[-1].bytes_sent / 12, rel=0.01)


MISTAKES = [
    (TOPK, ".abs().topk(", ".topk(", "not the largest"),
    (DILOCO, "(change + self.outer_momentum * self.momentum)", "self.momentum", "the outer update"),
    (TOPK, "totals[index].index_fill_(0, places[index], 0)", "0 * totals[index]", "gradient"),
    (LOCAL, "self.updates < self.period", "self.updates <= self.period", "differs from rank 0's"),
    (TOPK, "round(ratio *", "round(2 * ratio *", "where backend.ratio gives"),
    (TOPK, "total.div_(dist.get_world_size())", "total", "summed"),
    (TOPK, ".index_fill_(0, places[index], 0)", "", "wrong"),
    (
        TOPK,
        "return nullcontext()",
        "self.residuals = [0 * r for r in self.residuals]; return nullcontext()",
        "",
    ),
    (LOCAL, "self.updates < self.period", "self.updates < self.period - 1", "not what the optimizer makes"),
    (LOCAL, "change /= dist.get_world_size()", "pass", "the outer update"),
    (LOCAL, "dist.all_reduce(change)", "dist.broadcast(change, 0); change *= 2", "the outer update"),
    (DILOCO, "self.outer_momentum * self.momentum + change", "change", "the outer update"),
    (DILOCO, "self.outer_lr *", "1.001 * self.outer_lr *", "the outer update"),
    (LOCAL, "self.updates, self.start = 0, None", "self.updates = 0; self.start += 1e-3", "buffers|outer"),
    (LOCAL, "self.begin_period()  #", "self.begin_period(); self.parameters[0].grad *= 1.01  #", "own"),
]


@pytest.mark.parametrize(("line", "right", "wrong", "words"), first_of(MISTAKES, 4))
def test_a_mistake_in_the_method_is_different(train, monkeypatch, line, right, wrong, words):
    module, name = (topk, "TopK") if line == TOPK else (local_sgd, "LocalSgd")
    source, mistaken = inspect.getsource(module), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), mistaken)
    monkeypatch.setattr(engines, name, mistaken[name])
    record = train(f"{line} steps=7 batch_size=4").record
    assert record.verdict == "different"
    assert any(word in record.finding.message for word in words.split("|")), record.finding.message


@pytest.mark.parametrize(
    "line",
    first_of(
        f"{method} {work}"
        for work in (
            "model=branchnet nodes=3 global_batch=16 batch_size=4 optimizer=adamw",
            "dtype=float64 accumulate=2 decay=cosine check=every_step",
            "model=transformer dataset=text optimizer=adamw autocast=bfloat16",
            "model=custom model.factory=meddling:normed",
            "model=resnet18 batch_size=4 optimizer.weight_decay=0.01",
            "nodes=1",
            "lr=0",
            "paced=true paced_speed=5000",
        )
        for method in (DILOCO, TOPK)
    ),
)
def test_a_right_method_raises_no_alarm(train, line):
    record = train(f"{line} steps=7").record
    assert (record.verdict, record.finding) == ("approximate", None), record.notes


def test_local_sgd_that_never_reaches_an_average_is_unchecked(train):
    record = train("backend=local_sgd steps=6 batch_size=4").record
    assert (record.verdict, "Use steps=16 or more" in " ".join(record.notes)) == ("unchecked", True)


@pytest.mark.parametrize(
    "line",
    first_of(
        [
            f"{DILOCO} model=branchnet nodes=3",
            f"{TOPK} model=branchnet nodes=3",
            f"{OWN}Generates",
            f"{OWN}Gossip nodes=3 optimizer.momentum=0.3",
            f"{DILOCO} backend.period=5",
            f"{DILOCO} check=none",
        ],
        3,
    ),
)
def test_it_resumes_to_the_same_bits_and_figures(train, line):
    line = f"steps=11 batch_size=4 optimizer.momentum=0.9 test_every=1 dataset.test_samples=10 {line}"
    whole = train(line).record
    record = carried_on(line, train(f"{line} checkpoint_every=5", inject=killed_at(7)).folder)
    assert (record.resumed[0].step, record.error) == (5, None)
    assert (record.weights_sha256, record.verdict) == (whole.weights_sha256, whole.verdict)
    if whole.basis:
        assert (record.verdict, record.basis.drift) == ("approximate", whole.basis.drift)
        assert record.readings[-1].bytes_sent == pytest.approx(whole.readings[-1].bytes_sent, rel=0.01)


@pytest.mark.parametrize(
    ("line", "module", "arguments"),
    first_of(
        [(TOPK, topk, "TopK backend.args.ratio=0.05"), (LOCAL, local_sgd, "LocalSgd backend.args.period=3")]
    ),
)
def test_a_copy_runs_as_ones_own_to_the_same_bits(train, tmp_path, line, module, arguments):
    copy = shutil.copy(module.__file__, tmp_path / f"my_{arguments.split()[0]}.py")
    own = train(f"backend=custom backend.lossy=true backend.factory={copy}:{arguments} steps=7").record
    built_in = train(f"{line} steps=7").record
    assert (own.verdict, own.weights_sha256) == ("approximate", built_in.weights_sha256)
    assert own.basis.gradient_error == pytest.approx(built_in.basis.gradient_error)
    assert own.basis.bytes_needed == built_in.basis.bytes_needed


@pytest.mark.parametrize(
    ("line", "drifts"),
    first_of(
        [
            (f"{OWN}Gossip nodes=4", True),
            (f"{OWN}AveragesFirst model=custom model.factory=meddling:normed", True),
            (f"{OWN}Hoards", False),
            (f"{OWN}Votes", False),
            (f"{OWN}Gossip nodes=4 optimizer.momentum=0.9 steps=40", True),
            (f"{OWN}Signs", False),
            (f"{OWN}Signs lr=0", False),
            (f"{OWN}OneShot", True),
            ("backend=custom backend.lossy=true backend.hook=lossy_backends:signs_hook", False),
        ],
        3,
    ),
)
def test_a_declared_method_is_approximate_with_its_error_and_drift(train, line, drifts):
    record = train(f"steps=15 batch_size=4 {line}").record
    assert (record.verdict, record.basis.drift > 0) == ("approximate", drifts), record.notes
    assert record.basis.gradient_error > 0.1


@pytest.mark.parametrize(
    ("line", "cause", "words"),
    first_of(
        [
            ("Shrinks nodes=3 steps=60", "replicas_differ", "nothing older"),
            ("Alone", "replicas_differ", "nothing at all in 16 steps"),
            (
                "Zeros optimizer.weight_decay=0.01",
                "corrupt_gradient",
                "nothing of the ranks' gradients in 16",
            ),
            ("Pairs nodes=4", "replicas_differ", "ranks 0 and 1 closer to rank 2"),
            ("Undoes", "corrupt_gradient", "nothing"),
            ("Decays", "replicas_differ", "nothing at all"),
            ("Stops", "replicas_differ", "for 12 steps"),
            ("Forgets", "replicas_differ", "fc2.bias"),
            ("KeepsItsOwn", "replicas_differ", "for 16 steps"),
        ],
        4,
    ),
)
def test_one_that_delivers_nothing_or_parts_for_good_is_different(train, line, cause, words):
    finding = train(f"steps=16 batch_size=4 {OWN}{line}").record.finding
    assert (finding.cause, words in finding.message) == (cause, True), finding.message


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Alone steps=4", "Use more steps"),
        ("Delays steps=16", "through the gradient"),
        ("FeedsOne steps=16", "never delivered anything to 7 tensors"),
    ],
)
def test_what_cannot_be_told_is_unchecked(train, line, words):
    record = train(f"{OWN}{line} batch_size=4").record
    assert (record.verdict, words in " ".join(record.notes)) == ("unchecked", True), record.notes


def test_a_methods_key_is_for_that_method_alone():
    own = ["backend.factory=my:TopK", "backend.lossy=true", "backend.ratio=0.2"]
    with pytest.raises(BadInput, match=r"Use backend\.args\.ratio=0\.2"):
        Request.of(["backend=custom", *own], False, None).resolved()
    variants = Request.of(["backend=topk,custom", *own], True, None).resolved().variants
    assert [variant.config.backend.ratio for variant in variants] == [0.2, 0.01]


@pytest.mark.parametrize("name", first_of(["local_sgd", "topk"]))
def test_the_users_own_file_of_a_methods_name_still_runs_their_code(tmp_path, name):
    (tmp_path / "backend").mkdir()
    (tmp_path / f"backend/{name}.yaml").write_text("defaults: [custom]\nfactory: meddling:Mean\n")
    status, printed = run_command(
        f"--config-dir={tmp_path}", f"backend={name}", "steps=3", "out=run", cwd=tmp_path
    )
    run = Run(tmp_path / "run", read_record(tmp_path / "run"))
    assert (status, run.record.verdict, run.backend, run.is_lossy) == (0, "identical", name, False), printed
