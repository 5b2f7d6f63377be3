"""Values as people type them."""

from support import run_command


def test_predict_gives_one_answer_for_two_spellings(tmp_path):
    lines = ("link=25gbit node_link=1000gbit nodes=10", "link=25GbE node_link=1Tbps nodes=1e1")
    first, second = (
        run_command("predict", "model=convnet", "speed=100", "gpus=2", *line.split(), cwd=tmp_path)
        for line in lines
    )
    assert (first[0], first) == (0, second)
