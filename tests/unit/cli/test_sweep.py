"""The baseline that a sweep adds, a backend that a script refuses, and a script's run once more."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from made_up_runs import MadeUpSweep

import bench
from bench import api
from bench.cli import sweep
from bench.cli.baseline import missing_baselines
from bench.cli.resume import request_to_replay, request_to_resume, write_sweep
from bench.config.request import Kind, Request
from bench.config.validate import Allocation
from bench.errors import BadInput, Inapplicable


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()


def request(line, multirun=True):
    keys, _, script = line.partition(" -- ")
    return Request.of(keys.split(), multirun, None, script.split())


@pytest.mark.parametrize(
    ("line", "added"),
    [
        ("backend=ddp,byteps nodes=1,2", ["backend=serial nodes=1"]),
        ("nodes=1 gpus=2,4", ["backend=serial gpus=1"]),
        ("nodes=2,4 launcher=emulated link=1gbit,10gbit", ["backend=serial nodes=1"]),
        ("nodes=2,4 batch_size=8,16", [f"backend=serial nodes=1 batch_size={size}" for size in (8, 16)]),
        ("nodes=2,4 -- train.py", ["backend=ddp nodes=1"]),
        ("nodes=1,2 -- train.py", []),
        ("backend=serial,ddp nodes=1,2", []),
        ("backend=ddp,bucketed", []),
        ("nodes=2,4 model=payload", []),
    ],
)
def test_a_sweep_over_layouts_gets_one_baseline_for_each_workload(line, added):
    asked = request(line).resolved()
    assert missing_baselines(Request(Kind.STUDY, asked.variants), None) == []
    found = missing_baselines(asked, None)
    assert [" ".join(variant.varied) for variant in found] == added
    assert all(variant.config.world_size == 1 for variant in found)


@pytest.mark.parametrize("allocation", [None, Allocation((2, 2))])
def test_the_command_that_began_a_sweep_resumes_it_with_its_baseline(tmp_path, allocation):
    typed = request("nodes=1,2 repeats=3")
    asked = typed.resolved(allocation)
    began = Request(Kind.SWEEP, [*asked.variants, *missing_baselines(asked, allocation)])
    write_sweep(tmp_path, began)
    assert request_to_resume(typed, tmp_path, allocation).configs == began.configs
    assert [config.repeats for config in began.configs] == [3, 3, 3]


def test_a_sweep_goes_on_past_a_backend_that_its_script_refuses(tmp_path, monkeypatch, capsys):
    record, launched = MadeUpSweep(tmp_path / "made").add("nodes=2", loss=None).record, []

    def execute(spec, *_):
        launched.append(spec.config.backend.name)
        if spec.config.backend.name != "ddp":
            raise Inapplicable("It shards.")
        return record

    monkeypatch.setattr(sweep, "execute", execute)
    asked = request("backend=bucketed,ddp,allreduce repeats=2 out=out -- train.py").resolved()
    specs = [(v, SimpleNamespace(config=v.config, backend=Mock(runtime=None))) for v in asked.variants]
    _, runs, status = sweep.run_sweep(asked, specs, Mock(), "sweep")
    assert (launched, len(runs), status) == (["bucketed", "ddp", "allreduce", "ddp"], 2, 2)
    assert capsys.readouterr().err.count("It shards.") == 1


def test_a_replay_of_a_script_takes_a_layout_and_arguments_but_no_key_of_our_loop(tmp_path):
    run = MadeUpSweep(tmp_path / "made").add("nodes=2")
    config = request_to_replay(request("nodes=4", False), run.folder).config
    assert (config.world_size, config.global_batch, config.script) == (4, None, run["script"])
    other = request_to_replay(request("nodes=2 -- train.py --slow", False), run.folder)
    assert other.config.script == ["train.py", "--slow"]
    with pytest.raises(BadInput, match="batch_size=8 is for Lockstep's own training loop"):
        request_to_replay(request("batch_size=8", False), run.folder)
    with pytest.raises(BadInput, match="did not run this script"):
        request_to_resume(request("timeout=9 -- train.py --slow", False), run.folder, None)


def test_a_masked_argument_of_a_script_must_be_typed_again(tmp_path):
    words = "train.py --api-key sk-0123456789abcdef"
    run = MadeUpSweep(tmp_path / "made", words.split()).add("nodes=2")
    with pytest.raises(BadInput, match=r"held a secret.* -- train\.py --api-key"):
        request_to_resume(request("timeout=9", False), run.folder, None)
    resumed = request_to_resume(request(f"timeout=9 -- {words}", False), run.folder, None)
    assert resumed.config.script == words.split()


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        (["backend=ddp,bucketed", "--", "train.py", "a=1,2"], {}),
        ([], {"script": ["train.py", "a=1,2"], "backend": "ddp,bucketed"}),
    ],
)
def test_run_from_python_puts_the_script_last(tmp_path, monkeypatch, words, settings):
    MadeUpSweep(tmp_path / "out").add("nodes=2")
    monkeypatch.setattr(api, "_python", Mock(return_value=0))
    assert bench.run(*words, **settings, out="out").runs["script"].item() == "train.py --fast model=big"
    command = api._python.call_args.args[0]
    assert command[command.index("--multirun") + 1] == "backend=ddp,bucketed"
    assert command[-4:] == ["out=out", "--", "train.py", "a=1,2"]
