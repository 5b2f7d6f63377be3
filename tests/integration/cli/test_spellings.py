"""Values as people type them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from support import run_command

from bench.cli.resume import request_to_resume
from bench.config.fields import identity_fields, to_fields
from bench.config.hydra_config import compose, sweep
from bench.config.links import link_changes, links_of
from bench.config.overrides import parse_settings
from bench.config.request import Request
from bench.config.schema import key
from bench.errors import BadInput
from bench.predict.settings import PredictConfig
from bench.records import Record, write_record


def emulated(rate, delay="2ms"):
    changes = f"link_changes=[{{step:1,host:0,link:{rate}}}]"
    return ["launcher=emulated", f"link={rate}", f"link_delay={delay}", changes]


@pytest.mark.parametrize(
    "rate",
    ["2.5G", "2.5Gbps", "2.5gbps", "2.5GbE", "2.5 Gbit/s", "2.5Gb/s", "2500Mbps", "2.50GBIT", "312.5MByte/s"],
)
def test_each_spelling_of_a_rate_is_that_rate_and_the_same_work(rate):
    config = compose(emulated(rate, "2000us"))
    assert links_of(config, ["node0"])[0].bits_per_second == 2.5e9
    assert link_changes(config, 1, 2)[0].bits_per_second == 2.5e9
    assert identity_fields(to_fields(config)) == identity_fields(to_fields(compose(emulated("2.5gbit"))))


def test_a_resume_takes_another_spelling_of_its_rate(tmp_path):
    write_record(tmp_path, Record(to_fields(compose(emulated("1000mbit"))), {}, "", 2))
    request = request_to_resume(Request.of(emulated("1GbE"), False, None), tmp_path, None)
    assert links_of(request.config, ["node0"])[0].bits_per_second == 1e9


def test_predict_gives_one_answer_for_two_spellings(tmp_path):
    lines = ("link=25gbit node_link=1000gbit nodes=10", "link=25GbE node_link=1Tbps nodes=1e1")
    first, second = (
        run_command("predict", "model=convnet", "speed=100", "gpus=2", *line.split(), cwd=tmp_path)
        for line in lines
    )
    assert (first[0], first) == (0, second)


def test_a_count_may_have_an_exponent(tmp_path):
    line = "steps={0} nodes=[{1},1] dataset.samples={0} lr=1e0 paced=true model=alexnet model.args.x=1e4"
    line += " pace_changes=[{{step:{1},rank:0,times:2e0}}]"
    config = compose(line.format("1.5e4", "1E+1").split())
    assert repr(config) == repr(compose(line.format(15000, 10).split()))
    assert repr(config.model.args) == "{'x': 10000.0}"
    assert [variant.config.steps for variant in sweep(["steps=1e2,1e3"])] == [100, 1000]
    assert parse_settings(PredictConfig, ["batch_size=1e3"], "predict")[0].batch_size == 1000
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("label: 1e4x\nsteps: 1e4\ndataset: {samples: 2e3}\n")
    config = compose(["experiment=mine"], tmp_path)
    assert (config.label, config.steps, config.dataset.samples) == ("1e4x", 10_000, 2000)


def test_a_swept_factory_is_shown_as_typed():
    variants = sweep(["model=custom", "model.factory=m:a,m:b", r"model.args={f:m:c},{f:'x\:y'}"])
    assert variants[0].varied == ("model.factory=m:a", "model.args={f:m:c}")
    assert (variants[3].config.model.factory, variants[3].config.model.args) == ("m:b", {"f": r"x\:y"})


@pytest.mark.parametrize(
    ("typed", "guess"),
    [
        ("dtype=bfloat16", "autocast=bfloat16"),
        ("dtype=flaot64", "dtype=float64"),
        ("device=gpu", "device=cuda"),
        ("backend=nccl", "transport=nccl"),
        ("backend=DDP", "backend=ddp"),
        ("dataset=cifar", "dataset=cifar10"),
        ("optimizer.lr=1", "lr"),
        ("dataset.sampels=1", "dataset.samples"),
        ("precision=16", "autocast"),
        ("delay=5ms", "link_delay"),
        ("epoch=3", "epochs"),
        ("schedule=cosine", "decay"),
        *((typed, "") for typed in ("dtype=float128", "backend=ddp_bf16", "dataset=kmnist", "dropout=0.1")),
        *((typed, "") for typed in ("autocast=float8", "dataset.path=x", "log_every=3")),
    ],
)
def test_a_guess_is_what_was_meant_or_there_is_none(typed, guess):
    with pytest.raises(BadInput) as refusal:
        compose([typed])
    assert str(refusal.value).partition("Did you mean ")[2].partition("?")[0] == guess


@dataclass(frozen=True)
class Settings:
    steps: int = key(30, "a count", least=1)
    shuffle: bool = key(True, "a flag")
    expect: Any = key(None, "a list")
    label: str | None = key(None, "text", text=True)


def test_a_commands_own_keys_are_read_as_the_main_configs_are():
    typed = ["steps=1e2", "shuffle=false", "expect=[not_reduced,unexplained]", "label=a, ${b}"]
    settings, paths = parse_settings(Settings, [*typed, "runs/seed=1"], "mine")
    assert vars(compose(typed)).items() >= vars(settings).items()
    assert paths == [Path("runs/seed=1")]


@pytest.mark.parametrize("typed", ["steps=many", "steps=1.5", "steps=0", "shuffle=maybe", "shufle=true"])
def test_a_commands_own_keys_are_refused_as_the_main_configs_are(typed):
    with pytest.raises(BadInput) as main:
        compose([typed])
    with pytest.raises(BadInput) as other:
        parse_settings(Settings, [typed], "mine")
    assert str(other.value) == str(main.value).replace("python -m bench", "python -m bench mine")
