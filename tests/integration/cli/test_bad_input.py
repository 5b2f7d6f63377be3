"""Bad input that only the machine, the data, the model or an earlier run can show."""

import pytest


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


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("model=resnet", "resnet18"),
        ("batch_size=1 model=resnet18", "batch_size=2 or more"),
        ("link=200mbit", "launcher=emulated"),
        ("launcher=emulated", "link=200mbit"),
        ("link=200 launcher=emulated", "mbit"),
        ("link=1GB/s launcher=emulated", "Write 1gbit for bits, or 8gbit for bytes"),
        ("link=125mb/s launcher=emulated", "Write 125mbit for bits, or 1gbit for bytes"),
        ("link=1GBps launcher=emulated", "bits or bytes"),
        ("link=[1mbit] launcher=emulated", "node0, node1"),
        ("link=[1gbit,1gbit,junk] launcher=emulated", "junk needs"),
        ("link=100gbit launcher=emulated", "to 10gbit"),
        ("link_changes=[{step:1,host:2,link:5mbit}] link=1gbit launcher=emulated", "no host 2"),
        ("link_changes=[{step:1,host:true,link:5mbit}] link=1gbit launcher=emulated", "0 to 1"),
        ("link_delay=5 link=1gbit launcher=emulated", "ms"),
        ("link_changes=[1] link=1gbit launcher=emulated", "step:10"),
        ("nodes=17 link=1gbit launcher=emulated", "at most 16"),
        ("device=cuda", "Use device=cpu"),
        ("gpus=1", "Use gpus=0"),
        ("transport=nccl", "Use transport=gloo"),
        ("transport=mpi", "Use transport=gloo"),
        ("interface=eth0", "torchrun"),
        ("resume=nowhere", "use out="),
        ("replay=nowhere", "one run"),
        ("statistics=adaptdl", "nodes=1"),
        ("sampler=none global_batch=96", "multiple of 64"),
        ("test_every=1 dataset.test_samples=0", "test samples"),
        ("backend.release=0.2.5.post1", "byteps_ddp"),
        ("pace_changes=[{step:1,rank:2,times:2}] paced=true", "no rank 2"),
        ("data_dir=nowhere dataset=mnist", "Point data_dir"),
        ("dataset.samples=5000", "4000 or fewer"),
        ("dataset.samples=1000000000 dataset=synthetic", "fewer samples"),
        ("drop_last=true batch_size=3000", "drop_last=false"),
        ("reduction=exact backend=byteps_ddp", "serial, allreduce"),
        ("backend.compression=fp16 backend=serial", "Leave it out"),
        ("model.factory=a:b", "Use model=custom"),
        ("backend.hook=a:b", "Use backend=custom"),
        ("backend.compression=bf16", "Use fp16"),
        ("dataset=folder", "data_dir=FOLDER"),
        ("contract nodes=2", "Leave nodes out"),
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
    ],
)
def test_bad_input_names_the_key_the_value_and_the_fix(refusal, line, fix):
    message = refusal(line)
    assert line.split()[0] in message
    assert fix in message
    assert message.count("\n") == 1
