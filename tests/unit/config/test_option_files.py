"""A user's own file in one of the config's groups."""

from bench.config.hydra_config import sweep


def test_their_option_file_names_the_run(tmp_path):
    (tmp_path / "backend").mkdir()
    (tmp_path / "backend/mine.yaml").write_text("hook: theirs:mean_hook\n")
    ours, mine = (variant.config.backend for variant in sweep(["backend=ddp,mine"], tmp_path))
    assert (ours.hook, mine.name, mine.hook) == (None, "mine", "theirs:mean_hook")
