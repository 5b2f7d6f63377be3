import signal

import pytest

from bench.cli import main
from bench.config.hydra_config import compose, sweep


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    def refusal(line):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        before = sorted(tmp_path.rglob("*"))
        assert main(line.split()) == 2
        assert sorted(tmp_path.rglob("*")) == before
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("model.args.url=${oc.env:HOME} model=custom model.factory=a:b", "read the variable itself"),
        ("bakend=ddp", "Did you mean backend?"),
        ("+momentum=0.9", "optimizer.momentum"),
        ("backend=horovod", "byteps_ddp"),
        ("model=resnet", "resnet18"),
        ("experiment=nope", "faults"),
        ("nodes=0", "from 1 to 128"),
        ("nodes=true", "whole number"),
        ("nodes=1000000000", "from 1 to 128"),
        ("nodes=1,2", "Add -m"),
        ("nproc_per_node=[4,0]", "from 1 to 128"),
        ("nproc_per_node=[1,1,1] nodes=2", "Use nodes=3"),
        ("nproc_per_node=100", "at most 128"),
        ("global_batch=100", "Use global_batch=96 or 128"),
        ("accumulate=2 global_batch=64", "only one of the two"),
        ("batch_size=1 model=resnet18", "batch_size=2 or more"),
        ("batch_size=many", "whole number"),
        ("steps=-1", "steps=1 or more"),
        ("steps=", "whole number"),
        ("lr=1e+39", "or less"),
        ("size=full", "Add an experiment"),
        ("link=200mbit", "launcher=emulated"),
        ("launcher=emulated", "link=200mbit"),
        ("link=200 launcher=emulated", "mbit"),
        ("link=1GB/s launcher=emulated", "Write 1gbit for bits, or 8gbit for bytes"),
        ("link=125mb/s launcher=emulated", "Write 125mbit for bits, or 1gbit for bytes"),
        ("link=1GBps launcher=emulated", "bits or bytes"),
        ("steps=1.5e0", "whole number"),
        ("link=[1mbit] launcher=emulated", "node0, node1"),
        ("link=[1gbit,1gbit,junk] launcher=emulated", "junk needs"),
        ("link=100gbit launcher=emulated", "to 10gbit"),
        ("link_changes=[{step:1,host:2,link:5mbit}] link=1gbit launcher=emulated", "no host 2"),
        ("link_changes=[{step:1,host:true,link:5mbit}] link=1gbit launcher=emulated", "0 to 1"),
        ("link_delay=5 link=1gbit launcher=emulated", "ms"),
        ("link_changes=[1] link=1gbit launcher=emulated", "step:10"),
        ("nodes=17 link=1gbit launcher=emulated", "at most 16"),
        ("paced_speed=100", "paced=true"),
        ("model.mb=4", "model=payload"),
        ("lr=nan", "finite"),
        ("lr=(", "Write a value"),
        ("shuffle=maybe", "true or false"),
        ("check=off", "every_step"),
        ("dtype=float16", "float64"),
        ("device=cuda", "Use device=cpu"),
        ("gpus=1", "Use gpus=0"),
        ("gpus=2 nproc_per_node=3", "Leave one of them out"),
        ("gpus=2 device=cpu", "Leave one of them out"),
        ("transport=nccl", "Use transport=gloo"),
        ("transport=mpi", "Use transport=gloo"),
        ("autocast=bfloat16 dtype=float64", "Use dtype=float32"),
        ("interface=eth0", "torchrun"),
        ("checkpoint_every=5 fault=same_data", "Leave one of them out"),
        ("resume=nowhere", "use out="),
        ("replay=nowhere", "one run"),
        ("max_global_batch=512", "adaptive_batch=true"),
        ("max_global_batch=32 adaptive_batch=true", "Use 64 or more"),
        ("lr_scaling=lena adaptive_batch=true", "Leave it out"),
        ("loader_workers=1 adaptive_batch=true", "Leave it out"),
        ("statistics=adaptdl", "nodes=1"),
        ("sampler=none global_batch=96", "multiple of 64"),
        ("test_every=1 dataset.test_samples=0", "test samples"),
        ("backend.release=0.2.5.post1", "byteps_ddp"),
        ("pace_changes=[{step:1,rank:2,times:2}] paced=true", "no rank 2"),
        ("server", "HOST:PORT"),
        ("--build", "doctor"),
        ("optimizer.nesterov=true", "optimizer.momentum=0.9"),
        ("optimizer.momentum=0.9 optimizer=adamw", "optimizer=sgd"),
        ("data_dir=nowhere dataset=mnist", "Point data_dir"),
        ("dataset.samples=5000", "4000 or fewer"),
        ("dataset.samples=1000000000 dataset=synthetic", "fewer samples"),
        ("drop_last=true batch_size=3000", "drop_last=false"),
        ("reduction=exact backend=byteps_ddp", "serial, allreduce"),
        ("threads=2 reduction=exact", "threads=1"),
        ("backend.compression=fp16 backend=serial", "Leave it out"),
        ("model=custom", "model.factory=module:name"),
        ("model.factory=a:b", "Use model=custom"),
        ("backend.hook=a:b", "Use backend=custom"),
        ("model.args=3 model=alexnet", "model.args.NAME=VALUE"),
        ("backend.compression=bf16", "Use fp16"),
        ("dataset=folder", "data_dir=FOLDER"),
        ("contract nodes=2", "Leave nodes out"),
        ("expect=same_data", "duplicate_samples"),
        ("fault=sum_not_meen", "Did you mean fault=sum_not_mean?"),
        ("fault=sum_not_mean nodes=1", "nodes=2"),
        ("fault=sum_not_mean backend=serial", "backend=ddp"),
        ("fault=no_set_epoch epochs=1", "epochs=2"),
        ("fault=unsynced_buffers", "model=branchnet"),
        ("fault=same_dropout model=resnet18", "model=convnet"),
        ("fault=mean_of_means steps=5", "global_batch=96"),
        ("fault=padded_sampler", "dataset.samples=999"),
        ("fault=zero_for_unused model=branchnet", "weight_decay"),
        ("fault=hidden_fp16 backend=ddp_fp16", "lossless"),
        ("nonsense", "KEY=VALUE"),
        ("--nodes=2", "KEY=VALUE"),
    ],
)
def test_bad_input_names_the_key_the_value_and_the_fix(refusal, line, fix):
    message = refusal(line)
    assert line.split()[0] in message
    assert fix in message
    assert message.count("\n") == 1


def test_one_bad_run_stops_a_sweep_before_its_first(refusal):
    assert "global_batch=100" in refusal("-m global_batch=64,100")
    assert "more than 2000 runs" in refusal("-m seed=range(1000000000)")


def test_a_data_set_past_the_limit_is_refused_and_its_first_samples_are_not(refusal, train, tmp_path):
    (tmp_path / "endless.py").write_text(
        "import torch\nclass Data:\n    def __len__(self): return 10**10\n"
        "    def __getitem__(self, index): return torch.zeros(1, 28, 28), 0\n"
    )
    line = f"dataset=custom dataset.factory={tmp_path}/endless.py:Data dataset.classes=10 steps=1 nodes=1"
    assert "has 10,000,000,000 samples, and the limit is" in refusal(line)
    assert train(f"{line} dataset.samples=1000000").record.status == "ok"
    assert "the limit is" in refusal("dataset=synthetic dataset.shape=[1,1,1] dataset.samples=2e9")


def test_a_run_is_never_overwritten(refusal, train, tmp_path):
    folder = train("steps=1").folder
    record = (folder / "run.json").read_bytes()
    for line in (f"out={folder}", f"-m seed=1,2 out={folder}"):
        assert f"out={folder} already holds a run" in refusal(line)
    assert "is a file" in refusal(f"out={folder}/run.json/below")
    assert (folder / "run.json").read_bytes() == record


@pytest.mark.parametrize("text", ["a, b (c) é", "${oc.env:HOME}", "[bold]x=1", "007", "'a' or 'b'"])
def test_a_label_stays_as_typed(text):
    assert compose([f"label={text}"]).label == text
    assert [variant.config.label for variant in sweep([f"label={text}"])] == [text]


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: f"# A title\n---\n{text}".encode(),
        lambda text: text.partition("\n")[2].encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_a_users_experiment_file_sets_keys_however_it_was_saved(tmp_path, encode):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults:\n  - override /backend: allreduce\nnodes: 3\nlr: 1e-2\n"
    text += "label: Zoë\n"
    (tmp_path / "experiment/mine.yaml").write_bytes(encode(text))
    config = compose(["experiment=mine"], tmp_path)
    assert (config.backend.name, config.nodes, config.lr) == ("allreduce", 3, 0.01)
    assert config.label == "Zoë"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("nodez: 3", "nodez"),
        ("nodes: [", 'in "experiment/mine.yaml", line'),
        ("- nodes", "Cannot compose"),
        ("check: off", "check=False"),
        ("nodes: '3'", "nodes='3'"),
        ("backend: ddp", "override /backend"),
        ("experiment: {full: [seed=1]}", "size=full"),
        ('experiment: {quick: ["label=it\'s"]}', "open quote"),
    ],
)
def test_a_mistake_in_a_users_file_is_bad_input(refusal, tmp_path, text, said):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    assert said in refusal(f"--config-dir {tmp_path} experiment=mine")
