"""What a view is given beforehand, for a made-up layout of the user's own files."""

from bench.probe.sandbox.preparations import Layout, Preparations


def test_a_write_below_an_overlay_needs_nothing(tmp_path):
    preparations = Preparations()
    assert not preparations.allow_writing(tmp_path / "new/best.pt", Layout(mounted={tmp_path}))
    assert preparations.copies == preparations.folders == set()


def test_a_read_only_file_is_copied_once_it_is_written_and_asks_for_one_more_launch_only(tmp_path):
    file = tmp_path / "large.bin"
    file.touch()
    preparations, layout = Preparations(), Layout(mounted={tmp_path}, read_only={file})
    assert [preparations.allow_writing(file, layout) for _ in range(2)] == [True, False]
    assert (preparations.copies, preparations.folders) == ({file}, set(file.parents))
