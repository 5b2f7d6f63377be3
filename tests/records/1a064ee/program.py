"""A user's program, written from the docs of commit 1a064ee. It must keep working as it is."""

from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import bench


def build(width):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))


def points(count):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))
    return data, data


class OneMessage:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer  # what the loop calls and steps
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.in_step = False
        for parameter in model.parameters():
            dist.broadcast(parameter.data, src=0)

    def begin_step(self):
        if not self.in_step:
            for buffer in self.model.buffers():
                dist.broadcast(buffer, src=0)
        self.in_step = True

    @contextmanager
    def accumulating(self, *, last):  # around each micro-batch's forward and backward pass
        self.begin_step()
        yield

    def finish_gradients(self):  # once a step, also on a rank that had no micro-batch
        self.begin_step()
        tensors = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        tensors.append(tensors[0].new_tensor([p.grad is not None for p in self.parameters]))
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        *means, used = flat.div_(dist.get_world_size()).split([t.numel() for t in tensors])
        for parameter, mean, is_used in zip(self.parameters, means, used.tolist(), strict=True):
            parameter.grad = mean.view_as(parameter) if is_used else None
        self.in_step = False

    def close(self):
        Path(f"closed{dist.get_rank()}").touch()


def mean_hook(state, bucket):
    future = dist.all_reduce(bucket.buffer().div_(state["ranks"]), async_op=True).get_future()
    return future.then(lambda done: done.value()[0])


def compare_backends():
    Path("mine/backend").mkdir(parents=True)
    Path("mine/backend/one_message.yaml").write_text("factory: program:OneMessage\n")
    Path("mine/backend/hooked.yaml").write_text("hook: program:mean_hook\nargs: {ranks: 2}\n")
    results = bench.run(
        "backend=ddp,one_message,hooked",
        config_dir="mine",
        model=lambda: build(width=16),
        dataset=points,
        loss=nn.CrossEntropyLoss,
        steps=6,
        out="results",
        **{"dataset.args": {"count": 256}},
    )
    assert isinstance(results, bench.Results)
    assert (results.exit_status, results.folder, results.unreadable) == (0, Path("results"), {})
    runs = results.runs
    assert runs["backend"].tolist() == ["ddp", "one_message", "hooked"]
    assert set(zip(runs["status"], runs["verdict"], runs["ranks"], strict=True)) == {("ok", "identical", 2)}
    assert (runs["weights_sha256"].nunique(), set(runs["config.lr"])) == (1, {0.05})
    assert results.steps.pivot(index="step", columns="run", values="loss").shape == (6, 3)
    assert bench.load("results").runs.equals(runs)
    assert sorted(path.name for path in Path().glob("closed*")) == ["closed0", "closed1"]
    try:
        bench.run(no_such_key=1)
    except bench.BadInput:
        return
    raise AssertionError("an unknown key was accepted")


def watch_one_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found = []
    for seed in (rank, 0):  # each rank's own data, and then the same data on both
        torch.manual_seed(seed)
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with bench.watch(model, optimizer, every=1, expect=[], compression="none", timeout=120) as watched:
            for inputs in torch.utils.data.DataLoader(torch.randn(128, 8), batch_size=32):
                model(inputs).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert isinstance(watched, bench.Watched)
        found.append(watched)
    right, wrong = found
    assert (right.verdict, right.finding, right.steps, right.steps_checked) == ("consistent", None, 4, 4)
    assert list(right.notes) == []
    assert (wrong.verdict, wrong.finding.cause, wrong.finding.step) == ("different", "duplicate_samples", 0)
    dist.destroy_process_group()


def watch_a_loop():
    torch.multiprocessing.start_processes(watch_one_rank, (Path.cwd(),), nprocs=2, start_method="fork")
