"""The logs of real workers and scripts are masked and limited."""

import os
import re

from support import run_command

from bench.launch import log as logs
from bench.launch.processes import Process
from bench.launch.supervision import run_processes

TOKEN = "hf_" + "aB3" * 11


def test_a_workers_log_is_masked_and_limited(tmp_path):
    def worker(send):
        print(TOKEN)
        os.write(2, b"a line of C++\n" * 2**20)
        print("the end", TOKEN)

    run_processes([Process("rank0", 0, worker)], tmp_path, 300, lambda message: None)
    text = (tmp_path / "rank0.log").read_text()
    assert (TOKEN in text, text.splitlines()[-1].startswith("the end")) == (False, True)
    assert len(text) < logs.FIRST_BYTES + logs.LAST_BYTES + 100


def test_a_scripts_secrets_are_in_neither_its_logs_nor_the_traceback_that_is_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "from-the-environment")
    script = "import os, sys; print(os.environ['MY_API_KEY']); raise ValueError(f'refused {sys.argv[2]}')"
    (tmp_path / "train.py").write_text(script)
    line = "check out=out -- train.py --hub_token typed-by-hand"
    status, printed = run_command(*line.split(), cwd=tmp_path)
    stored = "".join(path.read_text() for path in (tmp_path / "out").rglob("*.*"))
    assert (status, "ValueError: refused" in printed, "ValueError: refused" in stored) == (1, True, True)
    assert not re.search("typed-by-hand|from-the-environment", printed + stored)
