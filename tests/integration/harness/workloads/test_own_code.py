"""The user's own model, data, loss and backend, and the models that take long to build."""

import re

import pytest
import theirs
import torch
from support import LOSSLESS, LOSSY, ROOT, exhaustive, first_of, run_command

import bench
from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.prepare import prepare

EXAMPLE = ROOT / "examples/language_model.py"
LANGUAGE = (
    f"model=custom model.factory={EXAMPLE}:Transformer dataset=custom dataset.factory={EXAMPLE}:passages "
    "model.args.width=16 batch_size=2 optimizer=adamw steps=10 check=every_step"
)
AWKWARD = "model=custom model.factory=theirs:Awkward dataset=custom dataset.factory=theirs:Noisy"
AWKWARD += " batch_size=4 steps=8"


@pytest.mark.parametrize(
    "backend", ["bucketed", *(exhaustive(name) for name in LOSSLESS + LOSSY if name != "bucketed")]
)
def test_frozen_tied_and_unused_parameters_and_dict_batches_work_under_every_backend(train, backend):
    reference, record = (train(f"{LANGUAGE} backend={name}").record for name in ("serial", backend))
    assert record.verdict == ("approximate" if backend in LOSSY else "identical")
    assert (record.weights_sha256 == reference.weights_sha256) == (backend in LOSSLESS)


@pytest.mark.parametrize(
    ("fault", "cause"),
    first_of([("zero_for_unused", "optimizer_update"), ("same_dropout", "shared_randomness")]),
)
def test_a_mistake_is_caught_on_their_model_too(train, fault, cause):
    assert train(f"{LANGUAGE} fault={fault}").record.finding.cause == cause


@pytest.mark.exhaustive
def test_powersgd_goes_on_training_a_layer_that_no_rank_used_for_a_step(train):
    def weights(steps):
        line = f"model=branchnet backend=ddp_powersgd steps={steps} save_model=true"
        return torch.load(train(line).folder / "model.pt")["branch.weight"]

    assert (weights(30) - weights(15)).abs().max() > 1e-4


@pytest.mark.exhaustive
def test_the_example_experiment_learns_english(tmp_path):
    arguments = ("--config-dir", "examples", "experiment=language_model", "backend=ddp", f"out={tmp_path}")
    status, printed = run_command(*arguments, cwd=ROOT)
    assert status == 0, printed
    (run,) = bench.load(tmp_path).runs.itertuples()
    # Guessing the most common byte, a space, is right a fifth of the time.
    assert (run.verdict, run.test_accuracy > 0.25) == ("identical", True)


@pytest.mark.parametrize(
    "line", first_of(["backend=ddp loader_workers=1", "backend=byteps nodes=3 accumulate=3"])
)
def test_counters_and_every_global_generator_are_replayed(train, line):
    assert train(f"{AWKWARD} {line} check=every_step").record.verdict in ("identical", "equivalent")


@pytest.mark.quick
def test_their_loss_finds_the_line(train):
    run = train(
        "model=custom model.factory=torch.nn:Linear model.args={in_features:1,out_features:1} dataset=custom "
        "dataset.factory=theirs.line loss=custom loss.factory=torch.nn:MSELoss lr=0.5 steps=40 "
        "save_model=true"
    )
    assert [tensor.item() for tensor in torch.load(run.folder / "model.pt").values()] == pytest.approx(
        [3, 1], abs=1e-4
    )


def test_our_model_takes_their_pictures_and_their_model_can_be_paced(train):
    assert train("dataset=custom dataset.factory=theirs:pictures dataset.classes=2 steps=2").record.agrees
    assert train(f"{LANGUAGE} paced=true steps=2").record.verdict == "identical"


@pytest.mark.exhaustive
def test_a_torchvision_model_trains_by_name(train):
    assert (
        train("model=squeezenet1_1 model.args.dropout=0.2 batch_size=4 steps=2").record.verdict == "identical"
    )


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("model=custom model.factory=nowhere:build", "No module named 'nowhere'.*PYTHONPATH"),
        ("model=custom model.factory=theirs", "module:name"),
        ("model=custom model.factory=theirs:Awkwrd", r"theirs.py has no Awkwrd.*Awkward"),
        ("model=custom model.factory=theirs:raises", r"theirs.py, line \d+: KeyError: 'no such size'"),
        ("model=custom model.factory=theirs:nothing", r"theirs.py, line \d+\) returned None.*nn.Module"),
        ("model=custom model.factory=theirs:linear model.args.wide=2", "wide.*model.args"),
        ("model=custom model.factory=theirs:linear model.args.inputs=5", "cannot be multiplied"),
        ("model=custom model.factory=torch.nn:Flatten", "no trainable"),
        ("dataset=custom dataset.factory=theirs:loader", "DataLoader.*__getitem__"),
        ("dataset=custom dataset.factory=theirs:raises", r"theirs.py, line \d+"),
        ("dataset=custom dataset.factory=theirs:line", "takes images"),
        ("dataset=custom dataset.factory=theirs:pictures", "dataset.classes"),
        ("loss=custom loss.factory=theirs:nothing", "function of"),
        ("loss=custom loss.factory=torch.nn:CrossEntropyLoss loss.args.reduction=none", "one number"),
        ("backend=custom backend.factory=theirs:nothing", "finish_gradients"),
        ("backend=custom backend.hook=theirs:nothing", "Future"),
        (f"{AWKWARD} backend=ddp_powersgd", "without an axis"),
    ],
)
def test_a_mistake_in_their_code_is_bad_input_that_points_at_it(line, said):
    with pytest.raises(BadInput, match=said):
        prepare(compose(line.split()))


def test_a_syntax_error_is_pointed_at(tmp_path):
    (tmp_path / "broken.py").write_text("import torch\n\ndef build(:\n")
    status, printed = run_command("model=custom", f"model.factory={tmp_path}/broken.py:build", cwd=tmp_path)
    assert (status, f"{tmp_path}/broken.py, line 3" in printed, "Traceback" in printed) == (2, True, False)


@pytest.fixture
def documented(tmp_path):
    (code,) = re.findall(
        r"```python\n(from contextlib.*?)```", (ROOT / "docs/extending.md").read_text(), re.S
    )
    assert len(code.splitlines()) < 40
    (tmp_path / "my_backend.py").write_text(code)
    return "backend=custom", f"backend.factory={tmp_path}/my_backend.py:OneMessage"


def test_the_documented_backend_keeps_the_contract_and_is_timed_on_the_shaped_link(documented, tmp_path):
    status, printed = run_command("contract", *documented, cwd=tmp_path)
    assert (status, printed.count("holds: ")) == (0, 7), printed
    line = (
        "-m",
        "backend=ddp,custom",
        documented[1],
        "model=branchnet",
        "steps=8",
        "launcher=emulated",
        "link=1gbit",
    )
    assert run_command(*line, "out=out", cwd=tmp_path)[0] == 0
    runs = bench.load(tmp_path / "out").runs
    assert (runs["verdict"].tolist(), runs["weights_sha256"].nunique()) == (["identical"] * 2, 1)
    ours, mine = (bench.records.read_record(tmp_path.joinpath(name)) for name in runs.index)
    assert mine.links[1].bytes_sent == pytest.approx(ours.links[1].bytes_sent, rel=0.1)


def test_the_contract_names_the_clause_that_a_backend_breaks(tmp_path):
    status, printed = run_command(
        "contract", "backend=custom", "backend.factory=theirs:Tutorial", cwd=tmp_path
    )
    assert (status, printed.count("holds: ")) == (3, 2)
    assert "DOES NOT HOLD: micro-batches add up" in printed
    hook = ("backend=custom", "backend.hook=theirs:mean_hook", "backend.args.divisor=1")
    assert (
        "the mean over the ranks: rank 0 has [18.0, 18.0], not [6, 6]"
        in run_command("contract", *hook, cwd=tmp_path)[1]
    )


@pytest.mark.parametrize(
    ("line", "verdict", "cause"),
    first_of(
        [
            ("backend.hook=theirs:mean_hook", "identical", None),
            ("backend.hook=theirs:mean_hook backend.args.divisor=1", "different", "gradient_scale"),
            ("backend.hook=HOOKS:bf16_compress_hook", "different", "precision_loss"),
            ("backend.hook=HOOKS:bf16_compress_hook backend.compression=bf16", "approximate", None),
            ("backend.factory=theirs:Tutorial model=resnet18 batch_size=2", "different", "buffers_differ"),
        ],
        2,
    ),
)
def test_their_backend_gets_its_verdict(train, line, verdict, cause):
    line = line.replace("HOOKS", "torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
    record = train(f"backend=custom {line} steps=2").record
    assert (record.verdict, record.finding and record.finding.cause) == (verdict, cause)


@pytest.mark.exhaustive
def test_python_runs_a_sweep_of_a_function_that_no_module_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    width = 784
    results = bench.run("fault=none,sum_not_mean", model=lambda: theirs.linear(width), steps=5, label="a, b")
    assert results.runs["verdict"].tolist() == ["identical", "different"]
    assert (results.exit_status, results.runs["label"].tolist()) == (3, ["a, b"] * 2)
    assert results.steps.groupby("run")["step"].max().tolist() == [4, 4]
    assert bench.load(results.folder).runs.equals(results.runs)
    with pytest.raises(bench.BadInput, match="Use global_batch=96 or 128"):
        bench.run(global_batch=100)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "line", ["model=resnet50 nodes=2 backend=byteps dataset=synthetic", "model=vgg16 nodes=1 backend=serial"]
)
def test_the_large_models_train(train, line):
    record = train(f"{line} batch_size=2 steps=1").record
    assert (record.status, record.verdict) == ("ok", "identical")
