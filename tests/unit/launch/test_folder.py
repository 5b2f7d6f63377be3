"""A folder is never overwritten, and its record can be closed however the work ends."""

import errno

import pytest

from bench import records
from bench.errors import BadInput, RunFailure
from bench.launch.folder import attempt, locked_folder, new_folder, refuse_if_taken


def test_new_folders_of_one_moment_are_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({new_folder(None, "run") for _ in range(3)}) == len(list(tmp_path.glob("runs/*"))) == 3


def test_a_folder_is_taken_once_a_record_in_it_has_content(tmp_path):
    with locked_folder(tmp_path, records.STEPS, resume=False):
        refuse_if_taken(tmp_path)
        (tmp_path / records.STEPS).write_text("step\n")
    with pytest.raises(BadInput, match="never overwritten"):
        refuse_if_taken(tmp_path)


@pytest.mark.parametrize(
    ("raised", "ending"),
    [
        (None, ("ok", None)),
        (KeyboardInterrupt(), ("interrupted", None)),
        (RunFailure("rank1 failed."), ("failed", "rank1 failed.")),
        (OSError(errno.ENOSPC, "No space"), ("failed", "the disk is full. Make room on it")),
    ],
)
def test_an_attempt_opens_the_record_and_frees_its_reserve_however_it_ends(tmp_path, raised, ending):
    def work():
        assert records.read_json(tmp_path / records.RECORD)["status"] == "running"
        assert (tmp_path / ".reserve").stat().st_size == 2**18
        if raised:
            raise raised

    opening = records.Record(config={}, environment={}, started="2026-01-01T00:00:00+00:00", world_size=2)
    assert attempt(tmp_path, opening, work) == ending
    assert [path.name for path in tmp_path.iterdir()] == [records.RECORD]
