"""steps.csv after a spreadsheet has saved it: the same figures, or the cause."""

import shutil

import pytest
from support import ROOT, run_command

import bench
from bench import records

CHECKPOINTED = ROOT / "tests/fixtures/records/checkpoint1"


def european(text):
    return text.replace(",", ";").replace(".", ",")


def resaved(source, folder, change):
    path = shutil.copytree(source, folder) / "steps.csv"
    path.write_text(change(path.read_text()))
    return folder


@pytest.mark.parametrize(
    "change",
    [
        european,
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t").replace("\n", "\t\t\r\n"),
        lambda text: "\ufeffMy run, step by step;;\n;;\n" + european(text) + ";;\n",
        lambda text: "".join('"' + line.replace(";", '","') + '"\n' for line in european(text).splitlines()),
        lambda text: text.rstrip(),
        lambda text: text + "8,0,2.2",
    ],
)
def test_a_spreadsheets_habits_change_no_figure(real, tmp_path, change):
    found = bench.load(resaved(real / "ddp", tmp_path / "ddp", change))
    assert not found.unreadable
    assert found.steps.equals(bench.load(real / "ddp").steps)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace(".", ","), "line 2 has 2"),
        (lambda text: european(text).replace(";0,05;", ";1.000;"), "one may mark thousands"),
        (lambda text: european(text).replace(";64;", ";1.024;"), "line 2 has samples='1.024'"),
        (lambda text: text.replace(",0.05,", ",5%,"), "line 2 has lr='5%'"),
        (lambda text: text.replace(",0.05,", ",0.0\0\0,"), "line 2 has lr="),
        (lambda text: text.replace(",0.05,", ",True,"), "line 2 has lr='True'"),
        (lambda text: text.replace("\n3,", "\n3,0,2.2\n3,"), "line 5 has"),
        (lambda text: text.replace("\n3,", "\n7,"), "line 5 has step 7, not 3"),
        (lambda text: text.partition("\n6,")[0], "6 of the run's 8 steps"),
        (lambda text: text.replace("loss", "Verlust"), "the column loss"),
        (lambda text: text.partition("\n")[2], "no line names its columns"),
        (lambda text: "", "0 of the run's 8 steps"),
    ],
)
def test_what_cannot_be_trusted_is_named(real, tmp_path, change, cause):
    found = bench.load(resaved(real / "ddp", tmp_path / "ddp", change))
    assert (found.steps.empty, len(found.runs)) == (True, 1)
    assert cause in found.unreadable["ddp"]


def test_every_command_names_the_cause(real, tmp_path):
    resaved(real / "ddp", tmp_path / "ddp", lambda text: text.replace(",0.05,", ",5%,"))
    for line, status in (("report ddp", 0), (f"compare ddp {real}/ddp", 0), ("resume=ddp", 2)):
        exited, printed = run_command(*line.split(), cwd=tmp_path)
        assert (exited, "line 2 has lr='5%'" in printed) == (status, True), printed


def test_a_resume_goes_on_from_the_plain_form(tmp_path):
    folder = resaved(CHECKPOINTED, tmp_path / "run", lambda text: "\ufeffA title\n" + european(text))
    assert run_command("resume=run", cwd=tmp_path)[0] == 0
    assert (folder / "steps.csv").read_bytes().startswith((CHECKPOINTED / "steps.csv").read_bytes())
    assert records.read_steps(folder)["step"].tolist() == list(range(8))
