"""steps.csv after a kill, and after a user has added to it."""

from support import ROOT

from bench import records

CHECKPOINTED = ROOT / "tests/fixtures/records/checkpoint1"


def test_a_writer_killed_anywhere_in_a_line_leaves_the_rows_before_it(tmp_path):
    header, first, second = (CHECKPOINTED / "steps.csv").read_text().splitlines(keepends=True)[:3]
    for length in range(second.rindex(",") + 2):  # within the last cell, any digits make a number
        (tmp_path / "steps.csv").write_text(header + first + second[:length])
        assert records.read_steps(tmp_path).to_csv(index=False) == header + first


def test_a_resume_keeps_the_users_column_and_ignores_what_follows_the_checkpoint(tmp_path):
    header, first = (CHECKPOINTED / "steps.csv").read_text().splitlines()[:2]
    kept = f"{header},Größe,n\n{first},Zoë,007\n"
    (tmp_path / "steps.csv").write_bytes(f"{kept}1,0,2\0\0\0\n".encode("cp1252"))
    records.truncate_steps(tmp_path, 1)
    assert (tmp_path / "steps.csv").read_text("utf-8") == kept
