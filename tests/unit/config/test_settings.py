"""Single values as people type them, for a run and for the commands with keys of their own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from bench.config.hydra_config import compose, sweep
from bench.config.schema import NETWORK_KEYS, Config, key
from bench.config.settings import read_keys
from bench.errors import BadInput
from bench.predict.settings import PredictConfig


def test_a_count_may_have_an_exponent(tmp_path):
    line = "steps={0} nodes=[{1},1] dataset.samples={0} lr=1e0 paced=true model=alexnet model.args.x=1e4"
    line += " pace_changes=[{{step:{1},rank:0,times:2e0}}]"
    config = compose(line.format("1.5e4", "1E+1").split())
    assert repr(config) == repr(compose(line.format(15000, 10).split()))
    assert repr(config.model.args) == "{'x': 10000.0}"
    assert [variant.config.steps for variant in sweep(["steps=1e2,1e3"])] == [100, 1000]
    assert read_keys(PredictConfig, ["batch_size=1e3"], "predict")[0] == {"batch_size": 1000}
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("label: 1e4x\nsteps: 1e4\ndataset: {samples: 2e3}\n")
    config = compose(["experiment=mine"], tmp_path)
    assert (config.label, config.steps, config.dataset.samples) == ("1e4x", 10_000, 2000)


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
    values, paths = read_keys(Settings, [*typed, "runs/seed=1"], "mine")
    settings = Settings(**values)
    assert vars(compose(typed)).items() >= vars(settings).items()
    assert paths == [Path("runs/seed=1")]


@pytest.mark.parametrize("typed", ["steps=many", "steps=1.5", "steps=0", "shuffle=maybe", "shufle=true"])
def test_a_commands_own_keys_are_refused_as_the_main_configs_are(typed):
    with pytest.raises(BadInput) as main:
        compose([typed])
    with pytest.raises(BadInput) as other:
        read_keys(Settings, [typed], "mine")
    assert str(other.value) == str(main.value).replace("python -m bench", "python -m bench mine")


def test_a_command_that_takes_some_of_a_runs_keys_reads_them_as_a_run_does():
    typed = ["nodes=[1e1,2]", "link=10 Gbit/s", "pace_changes=[{step:1e1,rank:0,times:2e0}]", "out=a,b"]
    values, _ = read_keys(Config, typed, "network", only=NETWORK_KEYS)
    assert repr(list(values.values())) == repr(
        [[10, 2], "10 Gbit/s", [{"step": 10, "rank": 0, "times": 2.0}], "a,b"]
    )
    assert vars(sweep(typed)[0].config).items() >= values.items()
    for argument, fix in (("steps=3", "Leave steps out"), ("nodes=2,3", "one value"), ("nodes", "KEY=VALUE")):
        with pytest.raises(BadInput, match=fix):
            read_keys(Config, [argument], "network", only=NETWORK_KEYS)
