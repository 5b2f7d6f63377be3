"""How a checked script ends: it finishes its training, quits in the middle of it, or is killed."""

import multiprocessing
import runpy
import shutil
import textwrap

import pytest
import torch
from support import ROOT, exhaustive, run_command

from bench.probe.endings import Endings
from bench.probe.mailbox import QUIT, Mailbox
from bench.records import read_record

LOOP = """
import os, sys

def train():
    batches = iter(range(3))
    for step in range(5):
        update()
        {within}
    {after}

try:
    train()
except (StopIteration, MemoryError):
    pass
"""


@pytest.mark.parametrize(
    ("within", "after", "how"),
    [
        ("pass", "pass", None),
        ("if step == 2: break", "pass", None),
        ("if step == 2: return", "pass", None),
        ("next(batches)", "pass", None),
        ("pass", "sys.exit(0)", None),
        ("pass", "os._exit(0)", None),
        ("pass", "raise SystemExit", None),
        ("os.fork() or os._exit(0)", "pass", None),
        ("sys.exit(0)", "pass", "by sys.exit() at train.py:8"),
        ("os._exit(0)", "pass", "by os._exit() at train.py:8"),
        ("exit()", "pass", "by exit() at train.py:8"),
        ("raise SystemExit", "pass", "left its training loop at train.py:8"),
        ("raise MemoryError", "pass", "left its training loop at train.py:8"),
    ],
)
def test_only_an_exit_or_an_error_within_the_loop_is_an_early_end(tmp_path, within, after, how):
    (tmp_path / "train.py").write_text(LOOP.format(within=within, after=after))
    mailbox, optimizer = Mailbox(tmp_path), torch.optim.SGD([torch.zeros(1)])

    def script():
        Endings(lambda how: how and mailbox.post(f"{QUIT}.rank0", how)).install()
        runpy.run_path(str(tmp_path / "train.py"), {"update": optimizer.step})

    process = multiprocessing.get_context("fork").Process(target=script)
    process.start()
    process.join()
    assert (process.exitcode, mailbox.has(f"{QUIT}.rank0")) == (0, bool(how))
    assert not how or how in mailbox.read(f"{QUIT}.rank0")


TRAINING = """
    import os, sys, torch, toy
    toy.start()
    rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(toy.model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in toy.batches(toy.dataset(32)):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
        {within}
    {after}
"""


@pytest.mark.parametrize(
    ("within", "after", "status", "words"),
    [
        (
            "os._exit(0)",
            "",
            5,
            "ended early, after 1 of 30 updates: rank 0 quit with status 0, by os._exit()",
        ),
        exhaustive("rank and os._exit(0)", "", 3, "rank 1 has ended early, by os._exit() at train.py:11"),
        exhaustive("os.execv('/bin/true', ['true'])", "", 5, "without Python's own shutdown"),
        exhaustive("pass", "os._exit(0)", 0, "8 updates of 2 ranks compared"),
        exhaustive("world == 1 and os.kill(os.getpid(), 9)", "", 5, "the twin was killed by SIGKILL"),
        exhaustive("rank and os.kill(os.getpid(), 9)", "", 1, "rank1 was killed by SIGKILL"),
    ],
)
def test_the_summary_says_how_the_script_ended(tmp_path, within, after, status, words):
    shutil.copy(ROOT / "examples/scripts/toy.py", tmp_path)
    (tmp_path / "train.py").write_text(textwrap.dedent(TRAINING.format(within=within, after=after)))
    found, printed = run_command("check", "out=out", "--", "train.py", cwd=tmp_path)
    assert (found, words in " ".join(printed.split())) == (status, True), printed
    assert (read_record(tmp_path / "out").verdict == "equivalent") == (status == 0)
