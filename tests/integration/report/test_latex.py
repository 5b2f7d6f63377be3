"""The table for a paper, as pdflatex sets it and as poppler reads it back."""

import os
import shutil
import subprocess

import pytest
from made_up_methods import Trainings

from bench.records import Verdict
from bench.report.collect import Collection
from bench.report.paper.choice import paper_files
from bench.report.sections import Sections

# Each label, with how it must read. In LaTeX's default font an underscore is a drawn line, and so no text.
LABELS = {
    r"\input{/nothing} & 50% #1": r"\input{/nothing}&50%#1",
    r"}\end{tabular}\\[2cm]": r"}\end{tabular}\\[2cm]",
    "[*] <a|b> --- x_y": "[*]<a|b>---xy",
    '$x^2$ ~ "q" `r\' \n\n ^^M': None,
    "\N{GREEK SMALL LETTER ETA}=1 \u6f22 \u00f0": "\N{GREEK SMALL LETTER ETA}=1(U+6F22)(U+00F0)",
    "W" * 40: "W" * 40,
}
DOCUMENT = r"""\documentclass[SIZE]{article}
\usepackage{booktabs}
\begin{document}
\listoftables
\begin{table} \centering \input{study} \caption{\lockstepcaption} \end{table}
\begin{table} \centering \input{labels} \caption{\lockstepcaption} \end{table}
\begin{table} \centering \input{configs} \caption{\lockstepcaption} \end{table}
\end{document}
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace", check=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with three tables, each with the usual columns."""
    root = tmp_path_factory.mktemp("paper")
    has_tools = all(map(shutil.which, ("pdflatex", "kpsewhich", "pdftotext")))
    if not (has_tools and run("kpsewhich", "booktabs.sty", cwd=root).stdout):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("It needs pdflatex, booktabs and pdftotext: install texlive-latex-recommended poppler-utils.")
    study, labels, configs = sweeps = [Trainings(root / name) for name in ("study", "labels", "configs")]
    study.study()
    for label in LABELS:
        for seed in (1, 2, 3):
            labels.train(f"backend=topk seed={seed}", [0.5] * seed + [0.99]).record.config["label"] = label
    for seed in (1, 2, 3):
        configs.add(f"seed={seed}", exchange=seed, test_accuracy=0.9 + seed / 100, loss=seed / 7)
    configs.add("fault=sum_not_mean lr=0.5", verdict=Verdict.DIFFERENT)
    for sweep in sweeps:
        text = paper_files(Sections(Collection(sweep.runs)))["table.tex"]
        sweep.folder.with_suffix(".tex").write_text(text, "utf-8")
    return root


@pytest.mark.parametrize("size", ["10pt", "11pt"])
def test_the_table_compiles_fits_the_text_and_reads_as_it_was_typed(folder, size):
    (folder / f"{size}.tex").write_text(DOCUMENT.replace("SIZE", size))
    compiled = run("pdflatex", "-interaction=nonstopmode", "-no-shell-escape", size, cwd=folder)
    assert compiled.returncode == 0, compiled.stdout
    log = (folder / f"{size}.log").read_text(errors="replace")
    assert "Overfull" not in log
    assert "Missing character" not in log
    text = "".join(run("pdftotext", "-raw", f"{size}.pdf", "-", cwd=folder).stdout.split())
    for expected in filter(None, LABELS.values()):
        assert expected in text.partition("Table1")[2].partition("Table2")[0]
    # The seeds of a labelled row reach the target after 200, 300 and 400 steps, at a second for each 100.
    for words in ("3[2,4]300[200,400]", "Timeto97%testaccuracy", "seconds(emulated)", "92.00[91.00,93.00]"):
        assert words in text
