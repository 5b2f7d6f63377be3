"""What reaches a process's log: all of a short output, both ends of a long one, and no secret."""

import os
import re

import pytest
from support import run_command

from bench.launch import log as logs
from bench.launch.processes import Process
from bench.launch.supervision import run_processes
from bench.records.privacy import mask_secrets

TOKEN = "hf_" + "aB3" * 11


def logged(path, pieces):
    """Return the file's content after each piece, and at the end."""
    log, contents = logs.Log(path), []
    with log.inlet:
        for piece in pieces:
            log.inlet.write(piece)
            log.read()
            contents.append(path.read_bytes())
    log.close()
    return [*contents, path.read_bytes()]


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(logs, "FIRST_BYTES", 100)
    monkeypatch.setattr(logs, "LAST_BYTES", 50)


@pytest.mark.parametrize("size", [0, 99, 100, 101, 150])
def test_an_output_within_the_limits_is_kept_in_every_byte(tmp_path, small_limits, size):
    output = (b"\xff caf\xc3\xa9\r50%\n" * 20)[:size]
    assert logged(tmp_path / "log", [output[n : n + 7] for n in range(0, size, 7)])[-1] == output


def test_a_long_output_keeps_both_ends_and_counts_the_rest(tmp_path, small_limits):
    lines = [b"line %03d\n" % number for number in range(1000)]
    first, count, last = re.split(rb"\[([\d,]+) bytes.*\n", logged(tmp_path / "log", lines)[-1])
    assert (first, last) == (b"".join(lines[:11]), b"".join(lines[-5:]))
    assert int(count.replace(b",", b"")) == 9 * (1000 - 16)


def test_no_part_of_a_secret_is_ever_on_the_disk_wherever_the_output_is_cut(tmp_path, small_limits):
    for padding in range(0, 160, 3):
        output = f"{'-' * padding}\nusing {TOKEN}\n{'-' * (padding % 47)}\n".encode()
        contents = logged(tmp_path / str(padding), [output[n : n + 9] for n in range(0, len(output), 9)])
        assert not any(b"aB3" in content for content in contents)


def test_a_private_key_that_comes_line_by_line_is_masked(tmp_path):
    lines = [b"-----BEGIN PRIVATE KEY-----\n", *[b"aB3d" * 16 + b"\n"] * 3, b"-----END PRIVATE KEY-----\n"]
    assert logged(tmp_path / "log", lines)[-1].decode() == mask_secrets(b"".join(lines).decode())
    assert b"aB3d" not in (tmp_path / "log").read_bytes()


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
