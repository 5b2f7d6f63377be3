import re
from pathlib import Path

import pytest
import yaml

from bench.config.request import Request
from bench.config.schema import CONF
from bench.errors import BadInput
from bench.report.collect import ARCHIVE
from bench.studies.publish import results
from bench.studies.registry import STUDIES, Study
from bench.studies.repositories.case import Edit, Repository
from bench.studies.repositories.cases import CASES
from bench.studies.repositories.clones import apply_edits
from bench.studies.repositories.running import jobs_of_cases, without_paths


def test_every_case_is_in_one_study_at_a_whole_commit_and_names_no_absolute_path():
    files = [CONF / f"experiment/{name}.yaml" for name in ("repositories", "first_try")]
    lines = [line for path in files for line in yaml.safe_load(path.read_text())["experiment"]["full"]]
    assert sorted(lines) == sorted(f"case={name}" for name in CASES)
    for case in CASES.values():
        assert not isinstance(case.source, Repository) or re.fullmatch("[0-9a-f]{40}", case.source.commit)
        assert not re.search(r"(?<!\w)[/~]\w+/", case.line), case.name


def test_cases_can_be_run_alone():
    request = Request.of(["experiment=repositories", "case=dit,detr"], True, None)
    assert [config.case for config in request.configs] == ["dit", "detr"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("case=dit", "a key of experiment=repositories"),
        ("experiment=faults clones=here", "a key of experiment=repositories"),
        ("experiment=repositories lr=1", "Leave lr out"),
        ("experiment=repositories", "add clones=FOLDER"),
        ("experiment=repositories clones=nowhere case=tim", "Did you mean case=timm"),
        ("experiment=repositories clones=nowhere case=timm", "git clone https://github.com/huggingface/"),
    ],
)
def test_bad_input_is_refused_before_any_check(line, said):
    with pytest.raises(BadInput, match=said):
        jobs_of_cases(Request.of(line.split(), False, None).configs)


def test_edits_take_the_indent_of_their_lines_and_move_no_other(tmp_path):
    (tmp_path / "a.py").write_text("if a:\n    b(\n    )\n    c\nd\n")
    apply_edits([Edit("a.py", 2, "x", replaces=2), Edit("a.py", 4, "if y:\n    z", replaces=0)], tmp_path)
    assert (tmp_path / "a.py").read_text() == "if a:\n    x\n    if y:\n        z\n    c\nd\n"


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ("at /tmp/x1/code/utils/loss.py:3", "at utils/loss.py:3"),
        ('File "/opt/my.env/lib/python3.11/site-packages/torch/optim/sgd.py"', 'File "torch/optim/sgd.py"'),
        ("in (/home/somebody/a-b/train.py) or ~/cache/x.pt", "in (train.py) or x.pt"),
        ("see logs/float32/twin.log, at 1/2", "see logs/float32/twin.log, at 1/2"),
    ],
)
def test_a_record_keeps_no_path_of_this_machine(text, published):
    fields = {"notes": [text], "steps": 3}
    assert without_paths(fields, Path("/tmp/x1/code")) == {"notes": [published], "steps": 3}


def test_make_results_leaves_out_what_needs_clones_and_a_published_first_try(tmp_path, monkeypatch, capsys):
    studies = {"repositories": STUDIES["repositories"], "once": Study("", is_run_once=True)}
    monkeypatch.setattr(results, "STUDIES", studies)
    (tmp_path / "results/theirs/once").mkdir(parents=True)
    (tmp_path / "results/theirs/once" / ARCHIVE).touch()
    results.publish_results(tmp_path, [], [], "mine", None, None, None)
    printed = capsys.readouterr().out
    assert "repositories is left out, since it needs clones" in printed
    assert "once is left out, since only its first try counts" in printed
