"""What reaches a process's log: all of a short output, both ends of a long one, and no secret."""

import re
from functools import partial

import pytest

from bench.launch import log as logs
from bench.records.privacy import mask_secrets

TOKEN = "hf_" + "aB3" * 11


def logged(path, pieces):
    """Return the file's content after each piece, and at the end."""
    log, contents = logs.Log(partial(logs.log_files(path.parent), path.stem)), []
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
    assert logged(tmp_path / "rank0.log", [output[n : n + 7] for n in range(0, size, 7)])[-1] == output


def test_a_long_output_keeps_both_ends_and_counts_the_rest(tmp_path, small_limits):
    lines = [b"line %03d\n" % number for number in range(1000)]
    first, count, last = re.split(rb"\[([\d,]+) bytes.*\n", logged(tmp_path / "rank0.log", lines)[-1])
    assert (first, last) == (b"".join(lines[:11]), b"".join(lines[-5:]))
    assert int(count.replace(b",", b"")) == 9 * (1000 - 16)


def test_no_part_of_a_secret_is_ever_on_the_disk_wherever_the_output_is_cut(tmp_path, small_limits):
    for padding in range(0, 160, 3):
        output = f"{'-' * padding}\nusing {TOKEN}\n{'-' * (padding % 47)}\n".encode()
        contents = logged(tmp_path / f"{padding}.log", [output[n : n + 9] for n in range(0, len(output), 9)])
        assert not any(b"aB3" in content for content in contents)


def test_a_private_key_that_comes_line_by_line_is_masked(tmp_path):
    lines = [b"-----BEGIN PRIVATE KEY-----\n", *[b"aB3d" * 16 + b"\n"] * 3, b"-----END PRIVATE KEY-----\n"]
    assert logged(tmp_path / "rank0.log", lines)[-1].decode() == mask_secrets(b"".join(lines).decode())
    assert b"aB3d" not in (tmp_path / "rank0.log").read_bytes()
