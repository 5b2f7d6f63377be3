"""What Hydra's users type: a primary config of their own, `~key`, and the keys under `hydra`."""

from datetime import date

import hydra
import pytest
from omegaconf import OmegaConf
from support import exhaustive

from bench.config.hydra_config import compose
from bench.config.request import Request
from bench.errors import BadInput


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/')}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def folder_of(line, config_dir=None, config_name=None):
    words = [word for word in line.split() if word != "-m"]
    request = Request.of(words, "-m" in line.split(), config_dir, config_name=config_name)
    (out,) = {config.out for config in request.configs}
    return out


def test_a_primary_config_needs_none_of_our_defaults_and_may_include_others(tmp_path):
    write(
        tmp_path,
        config="defaults: [base, {backend: bucketed}, {cluster: big}]\nsteps: 1e1",
        base="defaults: [{optimizer: adamw}]\nseed: 7",
        cluster__big="# @package _global_\nnodes: 4",
        more="defaults: [config, {override backend: zero}]\nseed: ${nodes}",
    )
    first, second = (compose([], tmp_path, name) for name in ("config", "more.yaml"))
    assert (first.backend.name, first.optimizer.name, first.model.name) == ("bucketed", "adamw", "convnet")
    assert (first.steps, first.seed, first.nodes) == (10, 7, 4)
    assert (second.backend.name, second.seed, second.steps) == ("zero", 4, 10)


@pytest.mark.parametrize(
    ("defaults", "lr"),
    [("[_self_, {optimizer: adamw}]", 0.001), ("[{optimizer: adamw}, _self_]", 0.3), ("[config]", 0.3)],
)
def test_the_later_entry_of_a_defaults_list_wins(tmp_path, defaults, lr):
    write(tmp_path, mine=f"defaults: {defaults}\nlr: 0.3")
    assert compose([], tmp_path, "mine").lr == lr


def test_an_experiment_wins_over_a_primary_config_and_a_typed_key_over_both(tmp_path):
    write(tmp_path, mine="nodes: 3\nseed: 1\nsteps: 5", experiment__more="nodes: 4\nseed: 2")
    config = compose(["experiment=more", "seed=3"], tmp_path, "mine")
    assert (config.steps, config.nodes, config.seed) == (5, 4, 3)


def test_a_deleted_key_returns_to_its_default_and_a_deleted_argument_is_gone(tmp_path):
    write(
        tmp_path,
        mine="defaults: [{optimizer: adamw}, {model: custom}, {experiment: faults}, _self_]\n"
        "lr: 0.3\nclip: 0.5\nlabel: x\nmodel: {factory: 'a:b', args: {width: 1, depth: 2}}",
    )
    config = compose(["~lr", "~clip=0.5", "~label", "~model.args.width", "~experiment"], tmp_path, "mine")
    assert (config.lr, config.clip, config.label, config.model.args) == (0.001, None, None, {"depth": 2})
    assert (config.experiment.name, config.nodes) == ("", 2)


def test_a_deleted_key_is_left_out_of_a_studys_lines(tmp_path):
    write(tmp_path, experiment__mine="experiment: {quick: [clip=0.5 seed=1]}")
    (config,) = Request.of(["experiment=mine", "~clip"], False, tmp_path).configs
    assert (config.clip, config.seed) == (None, 1)


def test_a_folder_gets_the_name_that_hydra_gives_it(tmp_path):
    pattern = "o/${now:%Y}/${hydra.job.name}-${steps}/${hydra.job.override_dirname}"
    excluded = "hydra.job.config.override_dirname.exclude_keys=[nodes]"
    words = ["steps=5", "seed=2", "nodes=3", f"hydra.run.dir={pattern}", "hydra.job.name=mine", excluded]
    write(tmp_path, app="{steps: 1, seed: 1, nodes: 1}")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        theirs = OmegaConf.select(hydra.compose("app", words, return_hydra_config=True), "hydra.run.dir")
    assert folder_of(" ".join(words)) == theirs == f"o/{date.today().year}/mine-5/seed=2,steps=5"


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("", "one/ddp-2"),
        ("-m seed=1,2", "many"),
        exhaustive("repeats=2", "many"),
        ("repeats=2 hydra.run.dir=a,b=c", "a,b=c"),
        ("out=typed", "typed"),
        exhaustive("resume=earlier", None),
    ],
)
def test_a_file_may_name_the_folders_of_runs_and_sweeps(tmp_path, line, folder):
    write(
        tmp_path,
        mine="hydra: {run: {dir: 'one/${hydra:runtime.choices.backend}-${nodes}'}, sweep: {dir: many}}",
    )
    assert folder_of(line, tmp_path, "mine") == folder


def test_a_folders_name_holds_no_secret():
    line = "model=custom model.factory=a:b model.args.token=Zq81xKw7Lp"
    folder = folder_of(line + " hydra.run.dir=${hydra.job.override_dirname}/${model.args.token}")
    assert "model.factory=a:b" in folder
    assert "Zq81xKw7Lp" not in folder


def test_values_that_ask_for_what_lockstep_does_anyway_change_nothing():
    line = "hydra.job.chdir=False hydra/launcher=basic hydra.output_subdir=null hydra/job_logging=disabled"
    assert Request.of(line.split(), False, None) == Request.of([], False, None)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("hydra: {job: {chdir: true}}", "out=DIR"),
        ("defaults: [{override hydra/launcher: joblib}]", "torchrun"),
    ],
)
def test_a_primary_config_is_refused_what_the_command_line_is(tmp_path, text, fix):
    write(tmp_path, mine=text)
    with pytest.raises(BadInput, match=fix):
        folder_of("", tmp_path, "mine")
